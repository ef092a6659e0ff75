"""An exception in our own code, met by one message: other mail goes on, and nothing is sent twice."""

import psycopg
import pytest

from relay.delivery import transaction
from relay.queue import dsns as reports
from relay.queue.transitions import Transitions
from relay.scheduler.health import Health
from relay.store.database import StoreError
from relay.store.postgres import Postgres
from relay.store.store import Store
from tests.scheduler.conftest import FULL, UNKNOWN, act


@pytest.fixture
def mx(relay):
    relay.tolerate_bugs = True
    return relay.add_mx("one.test")


@pytest.fixture
def break_for(monkeypatch):
    """Make a function raise whenever `message_of` its arguments is the one with the subject "Cursed"."""

    def patch(owner, name, message_of):
        real = getattr(owner, name)

        def broken(*arguments, **options):
            if message_of(*arguments).subject == "Cursed":
                raise KeyError("a bug")
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, broken)

    return patch


def states(relay):
    return {row.address: row.state for row in relay.rows() if row.message.sender}


def test_a_bug_in_one_delivery_defers_only_that_message(relay, mx, break_for, monkeypatch):
    break_for(transaction, "envelope", lambda mail, _: mail.rows[0].message)
    relay.send("cursed@one.test", subject="Cursed")
    relay.send("other@one.test")
    relay.advance("10m")
    assert mx.delivered == ["other@one.test"]
    assert 2 <= len(relay.events("deferred", cause="local")) == len(relay.log("delivery.failed")) <= 5
    monkeypatch.undo()
    relay.advance("20m")
    assert mx.delivered == ["other@one.test", "cursed@one.test"]


def test_a_bug_in_settling_a_delivery_does_not_send_it_again(relay, mx, break_for):
    break_for(Health, "learn", lambda _, job, *rest: job.batch.message)
    relay.send("cursed@one.test", subject="Cursed")
    relay.send("other@one.test")
    relay.advance("10m")
    assert sorted(mx.delivered) == ["cursed@one.test", "other@one.test"]
    assert set(states(relay).values()) == {"delivered"}


def test_a_bug_in_settling_a_refusal_neither_spins_nor_repeats_the_other_recipient(relay, mx, break_for):
    break_for(Transitions, "_defer", lambda _, row, *times: row.message)
    mx.on("rcpt", FULL, to="full@one.test")
    relay.send(["full@one.test", "ana@one.test"], subject="Cursed")
    relay.advance("10m")
    assert mx.delivered == ["ana@one.test"] and len(mx.offers) < 15
    assert states(relay) == {"full@one.test": "queued", "ana@one.test": "delivered"}


def test_a_bug_in_writing_a_report_still_tells_of_the_failure(relay, mx, break_for):
    break_for(reports, "write_dsn", lambda action, message, rows: message)
    mx.on("rcpt", UNKNOWN, to="gone@one.test")
    relay.send(["gone@one.test", "ana@one.test"], subject="Cursed")
    relay.advance("10m")
    assert [offer.recipient for offer in mx.offers] == ["gone@one.test", "ana@one.test"]
    assert states(relay) == {"gone@one.test": "failed", "ana@one.test": "delivered"}
    assert len(relay.events("failed")) == 1


@pytest.mark.parametrize("place", ["expire", "write_dsn"])
def test_a_bug_in_expiring_one_message_strands_no_other(relay, mx, break_for, monkeypatch, place):
    if place == "expire":
        break_for(Transitions, "expire", lambda _, row: row.message)
    else:
        break_for(reports, "write_dsn", lambda action, message, rows: message)
    mx.on("rcpt", FULL)
    relay.send("cursed@one.test", subject="Cursed", headers={"X-Relay-Lifetime": "4h"})
    relay.send("expiring@one.test", headers={"X-Relay-Lifetime": "4h"})
    relay.send("delayed@one.test")  # Its notice is due at the same moment.
    relay.advance("4h5m")
    assert states(relay)["expiring@one.test"] == "failed"
    assert len(relay.events("delayed", recipient="delayed@one.test")) == 1
    assert len([line for line in relay.log() if "traceback" in line]) < 100
    monkeypatch.undo()
    mx.on("rcpt")
    relay.advance("5h")
    assert mx.delivered == ["delayed@one.test"] and states(relay)["cursed@one.test"] == "failed"


def test_a_bug_in_an_action_strands_no_mail(relay, mx, break_for, monkeypatch):
    break_for(Transitions, "act", lambda _, row, action: row.message)
    mx.on("rcpt", FULL)
    queue_ids = [relay.send("other@one.test"), relay.send("cursed@one.test", subject="Cursed")]
    relay.settle()
    with pytest.raises(KeyError):
        act(relay, "retry", *queue_ids)
    mx.on("rcpt")
    relay.advance("10m")
    assert mx.delivered == ["other@one.test"]  # The action might have been a cancel, so its row waits for it.
    monkeypatch.undo()
    relay.advance("2m")
    assert mx.delivered == ["other@one.test", "cursed@one.test"]


def test_a_commit_that_seemed_to_fail_but_did_not_is_not_made_twice(start_relay, postgres, monkeypatch):
    relay, real, cut = start_relay(store={"url": postgres.new_database()}), Postgres.transact, []

    def answer_is_lost_once(db, work):
        result = real(db, work)
        if not cut and db.value("SELECT count(*) FROM events WHERE type = 'delayed'"):
            cut.append(True)
            raise psycopg.OperationalError("server closed the connection unexpectedly")
        return result

    monkeypatch.setattr(Postgres, "transact", answer_is_lost_once)
    relay.add_mx("one.test").on("rcpt", FULL)
    relay.send("ana@one.test", headers={"X-Relay-Lifetime": "5h"})
    relay.advance("6h")
    assert cut and len(relay.events("delayed")) == len(relay.events("failed")) == 1
    assert [mail.subject.partition(":")[0] for mail in relay.sink.mail] == [
        "Delayed, still trying",
        "Not delivered",
    ]


def test_a_store_that_cannot_be_read_for_a_moment_costs_no_attempt(relay, mx, monkeypatch):
    async def away(*_):
        raise StoreError("the database is away")

    mx.on("rcpt", FULL, None)
    relay.send("ana@one.test", text="large enough not to be read ahead\n" * 2000)
    relay.settle()
    monkeypatch.setattr(Store, "content", away)
    relay.advance("80s")
    monkeypatch.undo()
    relay.advance("2s")
    assert relay.wait_for_event("delivered").attempt == 2
