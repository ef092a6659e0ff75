import asyncio
import socket

import pytest

from relay.store.database import StoreError
from tests.intake.client import ENVELOPE


def test_pipelined_messages_are_answered_in_order_even_after_a_half_close(relay, connect):
    client = connect(relay)
    client.send((ENVELOPE + b"DATA\r\nHi\r\n.\r\n") * 3 + b"QUIT\r\n")
    client.socket.shutdown(socket.SHUT_WR)
    assert client.rest() == [250, 250, 354, 250] * 3 + [221]
    relay.until(lambda: len(relay.mail) == 3)


@pytest.mark.parametrize(
    ("commands", "codes"),
    [
        (b"RCPT TO:<a@example.net>\r\nDATA\r\n", [503, 503]),
        (b"MAIL FROM:<>\r\nMAIL FROM:<>\r\nDATA\r\n", [250, 503, 503]),
        (ENVELOPE + b"RSET\r\nDATA\r\n", [250, 250, 250, 503]),
        (ENVELOPE + b"EHLO again\r\nDATA\r\n", [250, 250, 250, 503]),
        (ENVELOPE + b"DATA now\r\n", [250, 250, 501]),
        (b"MAIL\r\nMAIL TO:<>\r\nMAIL FROM:<\r\nMAIL FROM:<a@[>\r\n", [501] * 4),
        (b"mail from: root\nrcpt to:<@hop.test:ana@example.net>\n", [250, 250]),
        (b"MAIL FROM:<> AUTH=<> BODY=8bitmime RET=hdrs ENVID=a+2Bb SMTPUTF8 SIZE=1\r\n", [250]),
        (
            b"MAIL FROM:<> REQUIRETLS\r\nMAIL FROM:<> SIZE=x\r\nMAIL FROM:<> SIZE=1 SIZE=1\r\n",
            [555, 501, 501],
        ),
        (
            b"NOOP\r\nVRFY root\r\nEXPN all\r\nHELP\r\nSTARTTLS\r\nAUTH PLAIN\r\n",
            [250, 252, 502, 214, 503, 502],
        ),
        (b"\r\n\xff\r\nEHLO\r\nWHAT\x1b[2J\r\n", [500, 500, 501, 500]),
        (b"NOOP " + b"x" * 20_000 + b"\r\nNOOP " + b"x" * 2_000_000 + b"\r\nNOOP\r\n", [500, 500, 250]),
    ],
    ids=range(12),
)
@pytest.mark.relay(any_login=False)
def test_each_command_gets_its_reply(relay, connect, commands, codes):
    assert connect(relay).codes(commands, len(codes)) == codes


@pytest.mark.parametrize(
    "local",
    ["=?utf-8?q?bob?=", "=?utf-8?q?a=0D=0Ab?=", '"a..b"', '"a b"', '"a:b,c"', '"a>\\"b"', "A%b!c", "用户"],
)
def test_a_local_part_leaves_as_it_came(relay, local):
    relay.send(f"{local}@example.net", sender=f"{local}@example.com", raw=b"Hi")
    mail = relay.wait_for_mail()
    assert (mail.sender, mail.recipients) == (f"{local}@example.com", [f"{local}@example.net"])


@pytest.mark.parametrize(
    "address", [b"a\0b@x.test", b"a\rb@x.test", b"a\xff@x.test", b"a(c)@x.test", b"a@", b""]
)
def test_a_bad_address_is_refused_and_is_an_event(relay, connect, address):
    assert connect(relay).codes(b"MAIL FROM:<>\r\nRCPT TO:<%b>\r\n" % address, 2) == [250, 501]
    assert relay.wait_for_event("refused").recipient.isprintable()


def test_an_international_domain_follows_idna_2008(relay):
    relay.send("ana@faß.example")
    assert relay.wait_for_mail().recipients == ["ana@xn--fa-hia.example"]


def test_the_ehlo_name_cannot_write_into_the_received_field(relay, connect):
    client = connect(relay)
    assert client.code(b"EHLO a\rBcc: x\x00(;") == 250
    client.submit()
    assert relay.wait_for_mail().raw.startswith(b"Received: from a_Bcc:_x___ ([127.0.0.1])\r\n")


@pytest.mark.parametrize("path", [b"/", b"/" + b"x" * 20_000, b"/" + b"x" * 300_000], ids=len)
def test_a_browsers_post_sends_no_mail(relay, connect, path):
    client = connect(relay, greet=False)
    client.send(b"POST %b HTTP/1.1\r\n\r\nEHLO x\r\n%bDATA\r\nHi\r\n.\r\n" % (path, ENVELOPE))
    assert 250 not in client.rest()
    assert not relay.rows()


def test_chunks_join_into_one_message(relay, connect):
    chunks = b"BDAT 12\r\nSubject: a\r\nBDAT 0\r\nBDAT 4\r\n\r\n.\rBDAT 5 LAST\r\n\n..xy"
    assert connect(relay).codes(ENVELOPE + chunks, 6) == [250] * 6
    assert relay.wait_for_mail().raw.endswith(b"Subject: a\r\n\r\n.\r\n..xy\r\n")


def test_a_refused_chunk_is_not_read_as_commands(relay, connect):
    client = connect(relay)
    assert client.codes(b"BDAT %d LAST\r\n%bDATA\r\n" % (len(ENVELOPE), ENVELOPE), 2) == [503, 503]
    assert client.codes(ENVELOPE + b"BDAT 1\r\nxDATA\r\nRCPT TO:<b@x.test>\r\n", 5) == [
        250,
        250,
        250,
        503,
        503,
    ]
    client.send(b"BDAT many\r\n")
    assert client.rest() == [521]


def test_a_store_that_fails_gives_4xx_and_the_next_message_starts_clean(relay, connect, monkeypatch):
    async def fail(*_):
        raise StoreError("disk I/O error in /secret/path")

    client, store = connect(relay), relay.app.queue.store
    with monkeypatch.context() as broken:
        broken.setattr(relay.app.scheduler, "accept", fail)
        reply = client.submit()
        assert reply.startswith("451 4.3.0") and "secret" not in reply
        broken.setattr(store, "suppressed", fail)
        broken.setattr(store.listed, "filled", False)
        assert client.codes(ENVELOPE + b"RSET\r\n", 3) == [250, 451, 250]
    client.submit(envelope=b"MAIL FROM:<>\r\nRCPT TO:<bo@example.net>\r\n")
    relay.settle()
    assert relay.sink.delivered == ["bo@example.net"]


def test_a_bug_gives_4xx_and_ends_the_connection(relay, connect, monkeypatch):
    relay.tolerate_bugs = True
    monkeypatch.setattr("relay.intake.admission.read_head", lambda *_, **__: 1 / 0)
    client = connect(relay)
    client.send(ENVELOPE + b"DATA\r\nHi\r\n.\r\nRCPT TO:<bo@example.net>\r\nDATA\r\n")
    assert client.rest() == [250, 250, 354, 421]
    assert "ZeroDivisionError" in relay.log("intake.failed")[0]["error"]


def test_mail_whose_client_is_cut_off_during_the_commit_is_still_delivered(relay, connect, monkeypatch):
    writer = relay.app.queue.store.writer
    commit = writer.commit

    def commit_and_cut_off(*arguments):
        for conversation in relay.app.listeners.conversations:
            asyncio.get_running_loop().call_soon(conversation.transport.abort)
        return commit(*arguments)

    monkeypatch.setattr(writer, "commit", commit_and_cut_off)
    connect(relay).submit(b"x" * 76 + b"\r\n" * 300_000)
    assert len(relay.wait_for_mail().raw) > 600_000


@pytest.mark.parametrize("opening", [b"DATA\r\n", b"BDAT 9000000\r\n"])
def test_a_client_that_hangs_up_midway_leaves_nothing(relay, connect, opening):
    client, bodies = connect(relay), relay.app.queue.store.files.folder
    client.send(ENVELOPE + opening + b"\r\n" + b"line\r\n" * 200_000)
    relay.until(lambda: list(bodies.iterdir()))
    client.close()
    relay.until(lambda: not list(bodies.iterdir()) and not relay.app.listeners.conversations)
    assert not relay.rows()


def test_endless_nonsense_ends_the_connection(relay, connect):
    client = connect(relay)
    client.send(b"WHAT\r\n" * 50)
    assert client.rest() == [500] * 4 + [502]
