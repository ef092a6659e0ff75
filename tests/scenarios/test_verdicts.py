"""What a receiving host says, and what becomes of the mail."""

import pytest

from relay.core.units import format_time
from relay.sink.server import EXTENSIONS
from relay.testing import Close, Drop, KeepAndDrop

TRIO = ["ana@example.net", "bo@example.net", "cy@example.net"]


@pytest.fixture
def relay_settings():
    return {"mx": True}


@pytest.fixture(params=["pipelined", "lockstep"])
def mx(relay, request):
    return relay.add_mx("example.net", extensions=EXTENSIONS[request.param == "lockstep" :])


def fates(relay, name):
    relay.settle()
    return [f"{row.state} {row.attempts}" for row in relay.rows(name)]


@pytest.mark.parametrize(
    "reply", ["250", "251 Fine", "299 5.0.0 Odd", Close(), b"250 OK\r\nnonsense\r\n"], ids=repr
)
def test_any_success_after_the_body_is_final(relay, mx, reply):
    mx.on("end", reply)
    name = relay.send()
    relay.advance("1h")
    assert (fates(relay, name), len(mx.mail)) == (["delivered 1"], 1)


@pytest.mark.parametrize("stage", ["mail", "rcpt", "data", "end"])
def test_a_5xx_fails_once_and_is_reported(relay, mx, stage):
    mx.on(stage, "550 5.7.1 Not wanted")
    name = relay.send()
    relay.advance("1d")
    assert (fates(relay, name), len(mx.connects)) == (["failed 1"], 1)
    assert relay.wait_for_event("failed").reply == "550 5.7.1 Not wanted"
    assert [mail.sender for mail in relay.sink.mail if b"Not wanted" in mail.raw] == [""]


@pytest.mark.parametrize(
    ("stage", "reply"),
    [
        *((stage, "451 4.3.0 Later") for stage in ("greeting", "ehlo", "mail", "rcpt", "data", "end")),
        ("greeting", "554 5.7.1 No service"),
        ("mail", "530 5.7.0 Must issue a STARTTLS command first"),
        ("rcpt", "503 5.5.1 Bad sequence of commands"),
        ("rcpt", "421 4.3.2 Closing"),
    ],
)
def test_what_may_pass_is_retried(relay, mx, stage, reply):
    mx.on(stage, reply, None)
    name = relay.send()
    assert fates(relay, name) == ["queued 1"]
    assert relay.wait_for_event("deferred").reply == reply
    relay.advance("5m")
    assert (fates(relay, name), len(mx.mail)) == (["delivered 2"], 1)


@pytest.mark.parametrize(
    ("end", "first"),
    [(None, "delivered"), ("554 5.6.0 No", "failed"), ("451 Later", "queued"), (Drop, "queued")],
)
def test_each_recipient_keeps_its_first_refusal(relay, mx, end, first):
    mx.on("rcpt", "252 Perhaps", "450 4.2.1 Later", "550 5.1.1 No such user")
    mx.on("end", end)
    name = relay.send(TRIO)
    assert fates(relay, name) == [f"{first} 1", "queued 1", "failed 1"]
    assert [row.status for row in relay.rows(name)[1:]] == ["4.2.1", "5.1.1"]


@pytest.mark.parametrize("last", [Drop, "421 4.3.2 Closing"])
def test_a_refusal_stands_if_the_host_then_hangs_up(relay, mx, last):
    mx.on("rcpt", None, "550 5.1.1 No such user", last)
    assert fates(relay, relay.send(TRIO)) == ["queued 1", "failed 1", "queued 1"]


def test_a_354_with_no_recipient_gets_no_message(relay, mx):
    mx.on("data", "354 Go on")
    assert fates(relay, relay.send("unknown@example.net")) == ["failed 1"]
    assert fates(relay, relay.send()) == ["delivered 1"]
    assert (mx.delivered, len(mx.connects)) == (["ana@example.net"], 1)


@pytest.mark.parametrize("reply", ["452 4.5.3 Too many recipients", "552 5.5.3 Too many recipients"])
def test_too_many_recipients_go_in_further_transactions_at_once(relay, mx, reply):
    mx.on("rcpt", lambda so_far: reply if so_far.recipients else None)
    assert fates(relay, relay.send(TRIO)) == ["delivered 1"] * 3
    assert len(mx.mail) == 3


def test_too_many_recipients_with_a_hang_up_does_not_spin(relay, mx):
    mx.on("rcpt", lambda so_far: "421 4.5.3 Too many recipients" if so_far.recipients else None)
    name = relay.send(TRIO)
    relay.advance("1h")
    assert sorted(mx.delivered) == TRIO and all(row.attempts <= 8 for row in relay.rows(name))


@pytest.mark.parametrize("stage", ["mail", "rcpt", "data"])
@pytest.mark.parametrize("reply", [Drop, "421 4.4.2 Closing", "554 Too many messages in this connection"])
def test_a_used_up_connection_costs_no_attempt(relay, mx, stage, reply):
    mx.on(stage, lambda so_far: reply if so_far.earlier else None)
    assert fates(relay, relay.send()) == fates(relay, relay.send()) == ["delivered 1"]
    assert [mail.connection for mail in mx.mail] == [1, 2]


def test_a_farewell_on_an_idle_connection_is_nobodys_reply(relay, mx):
    fates(relay, relay.send())
    relay.call(mx.disconnect, "554 5.4.2 Idle for too long")
    assert fates(relay, relay.send()) == ["delivered 1"]


def test_a_connection_lost_after_the_dot_is_an_attempt_even_if_it_was_reused(relay, mx):
    mx.on("end", None, KeepAndDrop, None)
    fates(relay, relay.send())
    name = relay.send()
    assert fates(relay, name) == ["queued 1"]
    assert "may arrive twice" in relay.rows(name)[0].reply


@pytest.mark.parametrize("reply", ["502 5.5.1 What?", Close("500 What?")], ids=repr)
def test_helo_follows_a_refused_ehlo(relay, mx, reply):
    mx.on("ehlo", reply)
    assert fates(relay, relay.send()) == ["delivered 1"]


@pytest.mark.parametrize("stage", ["greeting", "ehlo"])
@pytest.mark.parametrize("reply", ["421 4.3.2 Busy", Close("450 Busy"), Drop], ids=repr)
def test_the_next_host_is_tried_within_the_attempt(relay, stage, reply):
    first = relay.add_mx("example.net", "mx1.test", "mx2.test")
    first.on(stage, reply)
    assert fates(relay, relay.send()) == ["delivered 1"]
    relay.call(relay.sinks["mx2.test"].disconnect)
    assert fates(relay, relay.send()) == ["delivered 1"]
    assert len(first.connects) == 1


def test_a_hosts_dead_address_is_remembered(relay):
    alive, dead = relay.add_mx("example.net"), relay.add_host("dead.test")
    relay.names.add("mx.example.net", "A", dead.host)
    dead.on("greeting", Drop)
    alive.on("end", Close())
    for _ in range(10):
        assert fates(relay, relay.send()) == ["delivered 1"]
    assert len(dead.connects) == 1


@pytest.mark.parametrize("fault", ["servfail", "silent", "no address"])
@pytest.mark.relay(dns={"timeout": "20ms"})
def test_dns_trouble_is_retried_until_it_is_mended(relay, fault):
    mx, names = relay.add_mx("example.net"), relay.names
    names.remove("mx.example.net")
    {"servfail": names.broken, "silent": names.silent}.get(fault, set()).add("example.net")
    name = relay.send()
    relay.advance("2m")
    assert [(row.state, row.cause) for row in relay.rows(name)] == [("queued", "dns")]
    names.broken.clear()
    names.silent.clear()
    names.add("mx.example.net", "A", mx.host)
    relay.reload(dns={"timeout": "10s"})
    relay.advance("10m")
    assert mx.delivered == ["ana@example.net"]


@pytest.mark.relay(delivery={"allow_networks": ["127.0.0.1", "127.0.0.2"]})
@pytest.mark.parametrize(
    ("mx_record", "status", "attempts"),
    [(None, "5.1.2", 5), ("0 .", "5.1.10", 1), ("1 relay.test.", "5.4.6", 5), ("1 twin.test.", "5.4.6", 5),
     ("1 guarded.test.", "5.4.4", 5)],
)  # fmt: skip
def test_what_dns_rules_out_after_acceptance(relay, mx_record, status, attempts):
    twin, guarded = relay.add_host("twin.test", hostname="relay.test"), relay.add_host("guarded.test")
    relay.names.broken.add("example.net")
    name = relay.send(headers={"X-Relay-Send-At": format_time(relay.now() + 600)})
    relay.names.broken.clear()
    if mx_record:
        relay.names.add("example.net", "MX", mx_record)
    relay.advance("3h")
    [event] = relay.events("failed", queue_id=name)
    assert (event.status, event.attempt, event.reason) == (status, attempts, "undeliverable")
    assert not (twin.offers or guarded.connects or relay.events("suppressed"))


@pytest.mark.parametrize(("extension", "status"), [("8BITMIME", "5.6.7"), ("SIZE 100", "5.3.4")])
def test_mail_fails_only_if_every_host_answered_and_none_can_take_it(relay, extension, status):
    relay.add_mx("example.net", "mx1.test", "mx2.test", extensions=[extension])
    second = relay.sinks["mx2.test"]
    second.on("greeting", "421 Busy", None)
    name = relay.send("ané@example.net" if status == "5.6.7" else "ana@example.net")
    assert fates(relay, name) == ["queued 1"]
    relay.advance("5m")
    assert [(row.state, row.status) for row in relay.rows(name)] == [("failed", status)]
    assert not second.offers


def test_only_the_recipient_that_needs_smtputf8_fails_for_lack_of_it(relay):
    relay.add_mx("example.net", extensions=["PIPELINING"])
    name = relay.send([TRIO[0], "bö@example.net", TRIO[2]], mail_options=["SMTPUTF8"])
    assert fates(relay, name) == ["delivered 1", "failed 1", "delivered 1"]


def test_a_bug_in_one_delivery_is_retried_and_logged(relay, mx, monkeypatch):
    relay.tolerate_bugs = True
    with monkeypatch.context() as broken:
        broken.setattr("relay.delivery.transaction.envelope", lambda *_: 1 / 0)
        name = relay.send()
        assert fates(relay, name) == ["queued 1"]
    relay.advance("2m")
    assert fates(relay, name) == ["delivered 2"] and relay.log("delivery.failed")
