"""A queue that an earlier relay left behind, with one of everything that the store keeps."""

import contextlib
import re
import smtplib
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

from relay.admin.operations.requests import ChangeQueue
from relay.core.units import format_time
from relay.events.endpoints import endpoints_of
from relay.store.rollups import COUNTS
from tests.admin.api import api_of
from tests.store.conftest import settings_in

DUMP = Path(__file__).with_name("schema_1.sql")
LEFT_AT = 1_800_000_000
SMALL = "\r\n\r\n.Grüße\r\n".encode()
LARGE = b"A line of a body that is kept in a file.\r\n" * 8000
DOMAINS = ["one.test", "down.test", "slow.test", "quota.test", "paused.test"]


@pytest.fixture
def relay(start_relay, tmp_path):
    old = tmp_path / "old"
    (old / "bodies").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(old / "queue.db")) as db:
        db.executescript(DUMP.read_text(encoding="utf-8"))
        (old / "bodies" / db.execute("SELECT max(file) FROM bodies").fetchone()[0]).write_bytes(LARGE)
    relay = start_relay(mx=True, destinations={"quota.test": {"rate": "1/h"}})
    for domain in DOMAINS:
        relay.add_mx(domain)
    relay.stop()
    relay.advance(LEFT_AT - relay.now())
    relay.restart(data_dir=str(old))
    return relay


def test_all_that_waits_is_delivered_whole_and_in_its_time(relay):
    relay.advance("4h")
    arrivals = [(mail.recipients[0], mail) for mail in relay.mail if mail.sender]
    waited = {address: mail.time - LEFT_AT for address, mail in arrivals}
    earliest = dict.fromkeys(
        ["waiting@one.test", "large@one.test", "keyed@one.test", "replaced@one.test"], 48
    )
    earliest |= {"ana@slow.test": 0, "ana@down.test": 9, "second@quota.test": 3600}
    earliest |= {"ana@paused.test": 7200, "later@one.test": 10800}
    assert sorted(address for address, _ in arrivals) == sorted(earliest)
    assert {address: wait for address, wait in waited.items() if not 0 <= wait - earliest[address] < 60} == {}
    for address, mail in arrivals:
        assert mail.subject == "Kept" and mail.raw.endswith(LARGE if address == "large@one.test" else SMALL)
    bounced = re.findall(rb"rfc822; ?(\S+)\r\nAction: failed", b"".join(mail.raw for mail in relay.sink.mail))
    assert sorted(bounced) == [b"dead@one.test", b"gone@one.test"]
    (event,) = relay.events("delivered", recipient="waiting@one.test")
    assert (event.attempt, event.mail_class, event.tag) == (2, "transactional", "spring")
    assert event.metadata == {"user": 42}


@pytest.mark.parametrize(("action", "recipient"), [("release", "held@one.test"), ("resend", "dead@one.test")])
def test_held_mail_and_dead_letters_can_still_be_sent(relay, action, recipient):
    operation = next(one for one in relay.app.operations.offered if one.name == f"queue.{action}")
    assert relay.call(relay.app.operations.call, operation, ChangeQueue(recipient=recipient)).changed == 1
    assert relay.wait_for_mail(recipient).raw.endswith(SMALL)


def test_keys_and_suppressions_still_match(relay):
    assert relay.send("keyed@one.test", headers={"X-Relay-Idempotency-Key": "order-1"}) == "008EF37580000009"
    relay.send("replaced@one.test", headers={"X-Relay-Replace-Key": "code"})
    assert relay.wait_for_event("cancelled", recipient="replaced@one.test").queue_id == "008EF3758000000A"
    for address in ("listed@one.test", "gone@one.test"):
        with pytest.raises(smtplib.SMTPResponseException, match="suppressed"):
            relay.send(address)


def test_history_a_learned_pace_and_a_webhooks_place_are_kept(relay, tmp_path):
    assert [event.type for event in relay.events(recipient="cancelled@one.test")] == [
        "accepted",
        "deferred",
        "cancelled",
    ]
    paces = {block.key.destination: block.rate(LEFT_AT) for block in relay.app.scheduler.restraints.blocks}
    assert paces["mx:mx.slow.test"] == pytest.approx(1, rel=0.1)
    hook = {"url": "https://app.example.com/mail-events", "secret": "whsec_" + "A" * 32}
    store = relay.app.queue.store
    endpoints = endpoints_of(settings_in(tmp_path, webhooks=[hook]).webhooks, store.secret)
    (progress,) = relay.call(store.webhook_progress, [one.name for one in endpoints]).values()
    assert progress.cursor == 7


def test_its_history_is_in_the_reports(relay):
    relay.settle()
    api = api_of(relay)
    events = Counter(event["type"] for event in api.get("/v1/events")["events"])
    relay.stop()
    relay.advance("30d")
    relay.restart()
    until = format_time(LEFT_AT + 86400)
    total = api_of(relay).get("/v1/report", since="60d", until=until)["total"]
    assert {name: total[name] for name in COUNTS} == {name: events[name] for name in COUNTS}
    assert total["delivered"] and total["deferred"] and total["failed"]
