"""What a site that comes from Postfix relies on: its aliases, an archive, header rules and the hosts file."""

import os
import smtplib

import dkim
import pytest

from relay.delivery.dkim import generate_key
from relay.delivery.dns import hosts_file
from tests.intake.client import HASH, PASSWORD
from tests.postgres import engine, postgres  # noqa: F401

ARCHIVE = "all@archive.test"
LARGE = "A line of text.\n" * 30_000


@pytest.fixture
def signing(tmp_path):
    """Gives the settings that sign for example.com, and a check of a message's signature."""
    key, record = generate_key("ed25519", 0)
    (tmp_path / "s1.pem").write_bytes(key)
    settings = [{"domain": "example.com", "selector": "s1", "key": str(tmp_path / "s1.pem")}]
    return settings, lambda mail: dkim.verify(mail.raw, dnsfunc=lambda *_, **__: record.encode())


def test_dev_null_takes_mail_and_reports_and_sends_nothing(start_relay, tmp_path, engine):  # noqa: F811
    (tmp_path / "aliases").write_text("nobody: /dev/null\nroot: nobody, ana@example.net\n")
    relay = start_relay(aliases_file=str(tmp_path / "aliases"), **engine)
    (row,) = relay.rows(relay.send("nobody", text=LARGE, rcpt_options=["NOTIFY=SUCCESS"]))
    assert (row.state, row.reply) == ("delivered", "Discarded: it is an alias for /dev/null")
    relay.send(["nobody", "root", "unknown@example.net"], sender="nobody")
    relay.advance("1d")
    assert relay.sink.delivered == ["ana@example.net"] and not relay.app.scheduler.backlog.total
    assert not os.listdir(relay.app.queue.store.files.folder)


def test_a_report_to_an_empty_list_is_not_dropped(start_relay, tmp_path):
    (tmp_path / "aliases").write_text("team: :include:team.list\n")
    (tmp_path / "team.list").write_text("")
    relay = start_relay(aliases_file=str(tmp_path / "aliases"))
    relay.send("unknown@example.net", sender="team")
    assert "unknown@example.net" in relay.wait_for_mail("team@relay.test").text


@pytest.mark.parametrize("text", ["Hello", LARGE], ids=["small", "large"])
def test_the_archive_gets_one_signed_copy_that_leads_nowhere(start_relay, signing, text, engine):  # noqa: F811
    relay = start_relay(copy_to=ARCHIVE, dkim=signing[0], **engine)
    headers = {"X-Relay-Idempotency-Key": "k", "X-Relay-Replace-Key": "r"}
    (name,) = {relay.send("ana@example.net", text=text, headers=headers) for _ in range(2)}
    relay.settle()
    original, copy = relay.wait_for_mail("ana@example.net"), relay.wait_for_mail(ARCHIVE)
    assert (len(relay.mail), copy.sender, copy.text) == (2, "", original.text) and signing[1](copy)
    assert b"archive" not in original.raw and [row.address for row in relay.rows(name)] == ["ana@example.net"]
    assert not os.listdir(relay.app.queue.store.files.folder)


@pytest.mark.relay(copy_to=ARCHIVE)
def test_reports_are_not_copied_and_neither_is_mail_that_the_archive_gets_anyway(relay):
    relay.send([ARCHIVE.upper(), "unknown@example.net"])
    relay.settle()
    assert sorted(map(str.lower, relay.sink.delivered)) == [ARCHIVE, "app@example.com"]


@pytest.mark.parametrize("reply", ["550 5.1.1 No such user", "451 4.3.0 Later"])
@pytest.mark.relay(
    copy_to=ARCHIVE,
    postmaster="ops@example.com",
    listeners=[{"auth_without_tls": True}],
    users={"app": {"password_hash": HASH, "rate": "2/h"}},
    limits={"recipients": 1},
)
def test_a_failing_archive_is_not_the_senders_business(relay, reply):
    relay.sink.on("rcpt", reply, to=ARCHIVE)
    with relay.smtp() as client:
        client.login("app", PASSWORD)
        for _ in range(2):
            client.sendmail("app@example.com", "ana@example.net", "Subject: Hi\r\n\r\nHi")
            relay.settle()
        with pytest.raises(smtplib.SMTPSenderRefused):
            client.sendmail("app@example.com", "ana@example.net", "Subject: Hi\r\n\r\nHi")
    relay.advance("6d")
    assert relay.sink.delivered == ["ana@example.net"] * 2
    assert {event.recipient for event in relay.events(user="app")} == {"ana@example.net"}
    assert len(relay.events("failed", recipient=ARCHIVE)) == 2 and not relay.events("suppressed")


def test_a_copy_keeps_its_author_and_is_not_signed_for_a_user_who_may_not_use_it(start_relay, signing):
    relay = start_relay(
        copy_to=ARCHIVE,
        dkim=signing[0],
        listeners=[{"auth_without_tls": True}],
        users={"app": {"password_hash": HASH, "sender_domains": ["app.test"]}},
        routes=[
            {"hosts": "a.test", "recipient_domains": "archive.test", "bounce_sender": "daemon@example.com"},
            {"hosts": "b.test", "rewrite_from": "relay@app.test"},
        ],
    )
    relay.send(subject="Own")
    with relay.smtp() as client:
        client.login("app", PASSWORD)
        client.sendmail(
            "a@app.test", "ana@example.net", "From: boss@example.com\r\nSubject: Foreign\r\n\r\nHi"
        )
    own, foreign = (relay.wait_for_mail(ARCHIVE, subject=subject) for subject in ("Own", "Foreign"))
    assert (own.sender, own.parsed["From"]) == ("daemon@example.com", "app@example.com")
    assert b"DKIM-Signature" not in foreign.raw


def test_each_route_removes_its_own_fields_before_signing(start_relay, signing):
    relay = start_relay(
        dkim=signing[0],
        routes=[
            {
                "name": "one",
                "hosts": "one.test",
                "remove_headers": ["x-inside-*", "Reply-To"],
                "fallback": "two",
            },
            {"name": "two", "hosts": "two.test", "remove_headers": ["Received", "X-Inside-IP"]},
        ],
    )
    raw = (
        b"DKIM-Signature: v=1; d=app.test; h=From :\r\n X-Inside-IP; b=x\r\nFrom: app@example.com\r\n"
        b"X-INSIDE-IP: 10.0.0.1,\r\n 10.0.0.2\r\nX-Inside-IP : 10.0.0.3\r\nReply-To: r@example.com\r\n\r\n"
        b"X-Inside-IP: stays\r\n"
    )
    relay.send("1@example.net", raw=raw)
    first = relay.wait_for_mail("1@example.net")
    relay.call(relay.sinks["one.test"].stop)
    relay.send("2@example.net", raw=raw)
    relay.advance("1m")
    (second,) = relay.sinks["two.test"].mail
    for mail in (first, second):
        assert signing[1](mail) and b"10.0.0." not in mail.raw and b"d=app.test" not in mail.raw
        assert mail.text == "X-Inside-IP: stays\n"
    assert [("Reply-To" in one.parsed, "Received" in one.parsed) for one in (first, second)] == [
        (False, True),
        (True, False),
    ]


def test_the_hosts_file_outranks_dns_for_a_route_but_not_for_an_mx(start_relay, tmp_path, monkeypatch):
    monkeypatch.setattr(hosts_file, "HOSTS_FILE", tmp_path / "hosts")
    relay = start_relay(mx=True, routes=[{"hosts": "gateway.test", "recipient_domains": "one.test"}])
    listed, mx = relay.add_host("listed.test"), relay.add_mx("two.test")
    (tmp_path / "hosts").write_text(
        "# 127.0.0.9 gateway.test\nnonsense\n"
        f"{listed.address.partition(':')[0]}\tgw Gateway.test mx.two.test # x\n"
    )
    relay.send(["a@one.test", "b@two.test"])
    relay.settle()
    assert (listed.delivered, mx.delivered) == (["a@one.test"], ["b@two.test"])
