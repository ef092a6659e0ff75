import asyncio
import json
import time
from base64 import b64encode

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from standardwebhooks import Webhook

from relay.core.model import Options
from relay.events import posting, sender
from relay.events.webhooks import WebhookLag, Webhooks
from relay.store.change import Change, Note
from relay.store.ownership import Ownership
from tests.delivery.parts import serving
from tests.events.parts import MANUAL, SECRET, TAKEN, UNKNOWN, Queue, Receiver
from tests.postgres import postgres  # noqa: F401

pytestmark = pytest.mark.usefixtures("logged")
DAY = 86400


async def start(queue, *hooks, **settings):
    await queue.close()
    await queue.open(webhooks=list(hooks), **settings)


async def advance(queue, seconds):
    queue.clock.advance(seconds)
    await queue.webhooks.settled()


async def error_after_an_event(queue):
    await queue.accept()
    await queue.webhooks.settled()
    return (await queue.webhooks.lag())[0].error


async def test_events_arrive_in_order_and_signed(receiver, queue):
    await start(queue, receiver.hook())
    (row,) = await queue.accept("jörg@example.net", options=Options(metadata={"user": 42}))
    await queue.attempt(row, TAKEN)
    await queue.webhooks.settled()

    verified = [
        e for post in receiver.posts for e in Webhook(SECRET).verify(post.body, post.headers)["events"]
    ]
    assert [(e["type"], e["recipient"], e["metadata"]) for e in verified] == [
        ("accepted", "jörg@example.net", {"user": 42}),
        ("delivered", "jörg@example.net", {"user": 42}),
    ]
    assert receiver.posts[0].headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("length", [24, 31, 32])
@pytest.mark.parametrize("written", [str, lambda text: f"whsec_{text}", lambda text: text.rstrip("=")])
def test_any_secret_that_the_reference_library_takes_signs_alike(length, written):
    secret, now = written(b64encode(bytes(range(length))).decode()), str(int(time.time()))
    signature = posting.signature(secret, "msg_1", now, b"{}")
    Webhook(secret).verify(
        b"{}", {"webhook-id": "msg_1", "webhook-timestamp": now, "webhook-signature": signature}
    )


async def test_an_endpoint_without_a_secret_gets_unsigned_posts(receiver, queue):
    await start(queue, {"url": receiver.origin})
    assert not await error_after_an_event(queue)
    assert "webhook-signature" not in receiver.posts[0].headers


async def test_a_new_endpoint_starts_at_the_present(receiver, queue):
    await queue.accept()
    queue.reload(webhooks=[receiver.hook()])
    await asyncio.sleep(0)
    await queue.accept()
    await queue.webhooks.settled()
    assert receiver.ids == [2]


async def test_a_removed_endpoint_gets_no_more_and_holds_nothing_back(receiver, queue):
    await start(queue, receiver.hook())
    queue.reload()
    await queue.accept()
    assert await queue.webhooks.events_wanted_after() > 1
    await queue.webhooks.stop()
    assert not receiver.posts


async def test_a_filtered_endpoint_gets_its_types_and_keeps_up_with_the_rest(receiver, queue):
    await start(queue, receiver.hook(events=["failed"]))
    (row,) = await queue.accept()
    await queue.attempt(row, UNKNOWN)
    await queue.accept()
    await queue.webhooks.settled()
    assert [event["type"] for event in receiver.events] == ["failed"]
    assert await queue.webhooks.lag() == [WebhookLag(f"{receiver.origin}/...", 0, 0, "")]


async def test_a_failed_batch_is_repeated_unchanged_on_the_retry_steps(receiver, queue):
    receiver.status = 503
    await start(queue, receiver.hook())
    assert await error_after_an_event(queue) == "it answered 503"
    await queue.accept()
    tries = []
    for seconds in (0.5, 0.5, 59, 1, 59):
        await advance(queue, seconds)
        tries.append(len(receiver.posts))
    assert tries == [1, 2, 2, 3, 3]
    assert await queue.webhooks.lag() == [WebhookLag(f"{receiver.origin}/...", 2, 120, "it answered 503")]

    receiver.status = 200
    await advance(queue, 1)
    assert receiver.ids == [1, 2]
    batches = [(post.headers["webhook-id"], post.body) for post in receiver.posts]
    assert len(set(batches[:4])) == 1
    assert batches[4][0] != batches[0][0]
    assert await queue.webhooks.lag() == [WebhookLag(f"{receiver.origin}/...", 0, 0, "")]


async def test_a_clean_restart_repeats_nothing_and_loses_nothing(receiver, queue):
    await start(queue, receiver.hook())
    await queue.accept()
    await start(queue, receiver.hook())
    assert receiver.ids == [1]
    receiver.status = 500
    await queue.accept()
    await start(queue, receiver.hook())
    await queue.webhooks.settled()
    receiver.status = 200
    await advance(queue, 1)
    assert receiver.ids == [1, 2]


async def test_lag_is_known_to_a_process_that_does_not_send(receiver, queue):
    receiver.status = 500
    await start(queue, receiver.hook("/a"), receiver.hook("/b"))
    await queue.accept()
    await queue.webhooks.stop()
    await queue.accept()
    queue.clock.advance(7)
    assert await Webhooks(
        queue.parts.settings, queue.clock, queue.store, queue.feed, queue.parts.users
    ).lag() == [
        WebhookLag(f"{receiver.origin}/...", 2, 7, "it answered 500"),
        WebhookLag(f"{receiver.origin}/...#2", 2, 7, "it answered 500"),
    ]


async def test_a_new_token_in_the_url_keeps_the_backlog_and_neither_is_recorded(receiver, queue, logged):
    def hook(token):
        return {"url": f"{receiver.origin}/in-path?t={token}".replace("//", f"//me:{token}@")}

    receiver.status = 401
    await start(queue, hook("sesame1"))
    await error_after_an_event(queue)
    receiver.status = 200
    queue.reload(webhooks=[hook("sesame2")])
    await queue.webhooks.settled()

    assert receiver.ids == [1]
    assert receiver.posts[-1].headers["Authorization"] == "Basic " + b64encode(b"me:sesame2").decode()
    stored = await queue.store.notes_of_kind("webhook", 0)
    recorded = json.dumps([stored, logged()])
    assert len(stored) == 1
    assert "webhook.failed" in recorded
    assert "sesame" not in recorded
    assert "in-path" not in recorded


async def test_a_backlog_goes_in_bounded_batches(receiver, queue):
    await start(queue, receiver.hook())
    await queue.happen("refused", 2500, recipient="a@b.test")
    await queue.happen("refused", 1000, reply="x" * 1000)
    await queue.webhooks.settled()
    assert receiver.ids == list(range(1, 3501))
    assert len(receiver.posts) < 8
    assert max(len(post.body) for post in receiver.posts) <= sender.LARGEST_BATCH


async def test_batches_shrink_to_what_the_endpoint_takes(receiver, queue):
    receiver.largest = 10_000
    await start(queue, receiver.hook())
    await queue.happen("refused", 1000, recipient="a@b.test")
    await queue.webhooks.settled()
    assert receiver.ids == list(range(1, 1001))
    assert sum(post.status == 413 for post in receiver.posts) <= 4


async def test_batches_share_a_write_of_the_cursor(receiver, queue, monkeypatch):
    monkeypatch.setattr(sender, "_SAVE_DELAY", 3600)
    await start(queue, receiver.hook())
    saved = []
    queue.store.writer.observers.append(lambda changes, _: saved.extend(n for c in changes for n in c.notes))
    for _ in range(3):
        await error_after_an_event(queue)
    await start(queue)
    assert (len(receiver.posts), [note.value for note in saved]) == (3, ['{"cursor":3,"error":""}'])


async def test_the_cursor_is_written_without_a_stop(receiver, queue, monkeypatch):
    monkeypatch.setattr(sender, "_SAVE_DELAY", 0)
    await start(queue, receiver.hook())
    saved = asyncio.Event()
    queue.store.writer.observers.append(lambda changes, _: any(c.notes for c in changes) and saved.set())
    await queue.accept()
    await saved.wait()
    assert await queue.webhooks.events_wanted_after() == 1


async def test_an_endpoint_that_hangs_delays_no_other_and_no_stop(receiver, queue):
    async with Receiver() as hanging:
        hanging.answer = lambda request: asyncio.Event().wait()
        await start(queue, hanging.hook(), receiver.hook(), stop_timeout="50ms")
        await queue.accept()
        await hanging.called.wait()
        await queue.accept()
        while receiver.ids != [1, 2]:
            receiver.called.clear()
            await receiver.called.wait()
        await queue.webhooks.stop()
    assert (await queue.webhooks.lag())[0].behind == 2


async def test_a_post_has_a_deadline(receiver, queue, monkeypatch):
    monkeypatch.setattr(posting, "TIMEOUT", 0.05)
    receiver.answer = lambda request: asyncio.Event().wait()
    await start(queue, receiver.hook())
    assert await error_after_an_event(queue) == "no answer came in time"


async def test_an_endless_answer_counts_by_its_status(receiver, queue):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while not request.transport.is_closing():
            await response.write(b"x" * 10_000)
            await asyncio.sleep(0)
        return response

    receiver.answer = endless
    await start(queue, receiver.hook())
    assert not await error_after_an_event(queue)
    assert receiver.ids == [1]


async def test_a_redirect_is_a_failure(receiver, queue):
    receiver.status = 307
    await start(queue, receiver.hook())
    assert "redirects are not followed" in await error_after_an_event(queue)
    assert [post.path for post in receiver.posts] == ["/events"]


async def test_an_endpoint_that_is_gone_is_reported(queue):
    async with Receiver() as gone:
        pass
    await start(queue, gone.hook())
    assert (await error_after_an_event(queue)).startswith("cannot connect")


async def test_tls_is_verified_against_the_configured_roots(queue, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with Receiver(serving(authority.issue_cert("127.0.0.1"))) as secure:
        await start(queue, secure.hook())
        assert "certificate is not valid" in await error_after_an_event(queue)
        assert not secure.posts
        queue.reload(webhooks=[secure.hook()], delivery={"ca_file": "ca.pem"})
        await queue.webhooks.settled()
        assert secure.ids == [1]


@pytest.mark.parametrize(("value", "complaint"), [("", "HOOK_SECRET is empty"), ("not base64!", "whsec_")])
async def test_an_unusable_secret_holds_events_back(receiver, queue, logged, monkeypatch, value, complaint):
    monkeypatch.setenv("HOOK_SECRET", value)
    await start(queue, {"url": receiver.origin, "secret_env": "HOOK_SECRET"})
    assert complaint in await error_after_an_event(queue)
    assert complaint in logged("webhook.failed")[0]["error"]
    assert not receiver.posts
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    await advance(queue, 1)
    assert receiver.ids == [1]


async def test_retention_waits_for_an_endpoint_up_to_the_cap(receiver, queue, logged):
    async def kept_after(days):
        queue.clock.advance(days * DAY)
        wanted = await queue.webhooks.events_wanted_after()
        await queue.store.forget_old(
            queue.clock.now(), history=7 * DAY, failed_bodies=DAY, keep_events_after=wanted
        )
        return [(event.id, event.recipient) for event in (await queue.read()).events]

    receiver.status = 500
    await start(queue, receiver.hook())
    await queue.attempt((await queue.accept("old@example.net"))[0], TAKEN)
    queue.clock.advance(10 * DAY)
    await queue.accept("new@example.net")

    assert await kept_after(19) == [
        ("1", "old@example.net"),
        ("2", "old@example.net"),
        ("3", "new@example.net"),
    ]
    assert not logged("webhook.events_dropped")
    assert await kept_after(2) == [("3", "new@example.net")]
    assert [line["up_to_id"] for line in logged("webhook.events_dropped")] == [2]


class Contested(Ownership):
    shared = True
    ours = False

    def owns(self, name):
        return self.ours

    async def acquire(self, names):
        return set(names) if self.ours else set()


async def test_only_the_owner_sends_and_it_goes_on_from_the_stored_cursor(receiver, queue):
    ownership = queue.store.ownership = Contested()
    queue.reload(webhooks=[receiver.hook()])
    await queue.webhooks.settled()
    await queue.happen("refused", 3, recipient="a@b.test")
    await advance(queue, 10)
    assert not receiver.posts
    assert (await queue.webhooks.lag())[0].behind == 3

    (name,) = await queue.store.notes_of_kind("webhook", 0)
    await queue.store.writer.commit(Change(notes=[Note("webhook", name, '{"cursor":2}', 1e15)]))
    ownership.ours = True
    await advance(queue, 10)
    assert receiver.ids == [3]

    receiver.status = 500
    await error_after_an_event(queue)
    ownership.ours = False
    await advance(queue, 10)
    assert len(receiver.posts) == 2


async def test_one_of_two_relays_sends_for_both_and_the_other_takes_over(receiver, tmp_path, postgres):  # noqa: F811
    shared = {"store": {"url": postgres.new_database()}, "webhooks": [receiver.hook()]}
    async with Queue(tmp_path / "first", shared) as first:
        await first.webhooks.settled()
        second = await Queue(tmp_path / "second", shared).__aenter__()
        await second.webhooks.settled()
        await second.accept()
        await receiver.called.wait()
    try:
        await second.accept()
        assert [lag.behind for lag in await second.webhooks.lag()] == [1]
        await advance(second, 10)
    finally:
        await second.close()
    assert receiver.ids == [1, 2]


async def test_the_manuals_receiver_works(queue, monkeypatch, capsys):
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    example = {"__name__": "example"}
    exec(MANUAL.read_text().split("```python")[1].split("```")[0], example)
    async with TestServer(example["app"], host="127.0.0.1") as server:
        url = str(server.make_url("/mail-events"))
        await start(queue, {"url": url, "secret": "whsec_" + "b3RoZXIx" * 4})
        assert await error_after_an_event(queue) == "it answered 401"
        queue.reload(webhooks=[{"url": url, "secret": SECRET}])
        await queue.webhooks.settled()
    assert capsys.readouterr().out == "accepted ana@example.net\n"
