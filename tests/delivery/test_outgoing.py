import asyncio
import threading
from pathlib import Path

import dkim as dkimpy
import pytest
from msgspec.structs import replace

from relay.clock import Clock
from relay.config.errors import SettingsError
from relay.config.settings import DkimKey, Route, Settings, User
from relay.config.values import MailHost, MailPatterns
from relay.core.mime import reencoding
from relay.core.mime.wire import has_long_line
from relay.core.model import Content, Message, Options, Trait
from relay.delivery.dkim import LOOK_EVERY, generate_key
from relay.delivery.loading import load
from relay.delivery.outgoing import Capabilities, Preparer
from relay.users.directory import Directory
from relay.users.keyring import Keyring
from tests.core.letters import leaves, longest_line, parsed, stuff, unstuff

MODERN, EIGHT_BIT, SEVEN_BIT = Capabilities(True, True), Capabilities(True, False), Capabilities(False, False)
HEAD = b"From: app@app.test\r\nSubject: Hi\r\n"
UTF8_HEAD = "From: Jörg <app@app.test>\r\nSubject: Grüße\r\n".encode()
GERMAN = ".Grüße\r\n".encode()
MESSAGE = Message(1, 1, "app@app.test", "default", 0, 0, 0, client="192.0.2.1")
TO_MANY = replace(MESSAGE, count=5)


class Bench:
    def __init__(self, folder):
        self.folder, self.scratch = folder, folder / "scratch"
        self.clock = Clock(frozen_at=1_700_000_000)
        self.records = {}

    def key(self, selector="s1", kind="ed25519"):
        pem, self.records[selector] = generate_key(kind)
        (self.folder / selector).write_bytes(pem)
        return DkimKey(domain="app.test", selector=selector, key=self.folder / selector)

    def preparer(self, *keys, **settings):
        given = Settings(hostname="relay.test", dkim=keys, **settings)
        keyring = Keyring(lambda: given, self.clock, Directory(lambda: given, store=None))
        return Preparer(keyring.signers, self.clock, self.scratch)

    def content(self, head=HEAD, body=b"Hi\r\n", in_file=False):
        body, path = stuff(body), self.folder / "body"
        traits = Trait.EIGHT_BIT_BODY * (not body.isascii()) | Trait.LONG_LINES * has_long_line(head + body)
        if not in_file:
            return Content(head, body, "", len(body), traits)
        path.write_bytes(body)
        return Content(head, b"", str(path), len(body), traits)

    def verifies(self, data, index=0):
        return dkimpy.DKIM(data).verify(index, lambda name, **_: self.records[name[:2].decode()].encode())


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def sent(outgoing):
    content = outgoing.content
    body = Path(content.path).read_bytes() if content.path else content.body
    assert outgoing.size == len(content.head) + 2 + len(body) and content.body_size == len(body)
    return content.head + b"\r\n" + unstuff(body)


def route(**settings):
    return Route(hosts=(MailHost.read("smtp.provider.test"),), **settings)


@pytest.mark.parametrize(
    ("head", "body", "offer", "declared"),
    [
        (HEAD, b"Hi\r\n", MODERN, (False, False)),
        (HEAD, GERMAN, EIGHT_BIT, (True, False)),
        (HEAD, GERMAN, SEVEN_BIT, None),
        (HEAD, b"x" * 999 + b"\r\n", MODERN, None),
        (UTF8_HEAD, b"", MODERN, None),
        ("From: a@bücher.test\r\nCc: jörg@one.test\r\n".encode(), b"", MODERN, None),
        ("From: jörg@app.test\r\n".encode(), b"", MODERN, (True, True)),
        (HEAD + "Reply-To: J <jörg@app.test>\r\n".encode(), b"", MODERN, (True, True)),
        (b"DKIM-Signature: x\r\n" + UTF8_HEAD, b"", MODERN, (True, False)),
        (UTF8_HEAD, b"", EIGHT_BIT, None),
        (b"Subject: caf\xe9\r\n", b"", MODERN, (True, False)),
        (b"Subject: caf\xe9\r\n", b"", SEVEN_BIT, None),
        (b"DKIM-Signature: x\r\n" + UTF8_HEAD, GERMAN, SEVEN_BIT, (False, False)),
    ],
)
async def test_what_goes_as_it_is_and_what_it_declares(bench, head, body, offer, declared):
    content = bench.content(head, body)
    outgoing = await bench.preparer().prepare(MESSAGE, content, offer, route())
    assert ((outgoing.eight_bit, outgoing.utf8) if outgoing.content == content else None) == declared


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("offer", [MODERN, EIGHT_BIT, SEVEN_BIT])
@pytest.mark.parametrize("body", [GERMAN, GERMAN + b"long " * 30_000 + b"\r\n"], ids=["short", "long"])
async def test_every_signature_verifies_after_repair(bench, body, offer, in_file):
    preparer = bench.preparer(bench.key("s1", "rsa"), bench.key("s2"))
    content = bench.content(UTF8_HEAD + b"X-Long:" + b" word" * 300 + b"\r\n", body, in_file)
    outgoing = await preparer.prepare(MESSAGE, content, offer, None)
    data = sent(outgoing)
    assert bench.verifies(data, 0) and bench.verifies(data, 1)
    assert leaves(data) == [body] and parsed(data)["Subject"] == "Grüße" and longest_line(data) <= 998
    assert (outgoing.eight_bit, outgoing.utf8) == (not data.isascii(), False)
    assert offer.eight_bit or data.isascii()
    outgoing.discard()
    assert not list(bench.scratch.glob("*")) and (not in_file or Path(content.path).exists())


async def test_the_head_stays_raw_only_for_an_envelope_that_needs_smtputf8(bench):
    head = UTF8_HEAD + "To: jörg@one.test, ana@bücher.test\r\n".encode()
    preparer, arguments = bench.preparer(bench.key()), (TO_MANY, bench.content(head), MODERN, None)
    assert (await bench.preparer().prepare(*arguments, international=True)).utf8
    raw, encoded = await preparer.prepare(*arguments, international=True), await preparer.prepare(*arguments)
    assert raw.utf8 and raw.content.head.endswith(head)
    assert not encoded.utf8 and sent(encoded).isascii() and b"ana@xn--bcher-kva.test" in sent(encoded)
    assert bench.verifies(sent(raw)) and bench.verifies(sent(encoded))


@pytest.mark.parametrize(
    ("host", "is_ses"),
    [
        ("email-smtp.eu-west-1.amazonaws.com:587", True),
        ("Email-SMTP-fips.us-gov-west-1.amazonaws.com", True),
        ("email-smtp.us-east-1.api.aws", True),
        ("vpce-0a1b-c2d3.email-smtp.us-east-1.vpce.amazonaws.com", True),
        ("abc.fips.wmjb.mail-manager-smtp.amazonaws.com", True),
        ("ec2-192-0-2-1.eu-west-1.compute.amazonaws.com", False),
        ("email-smtp.eu-west-1.amazonaws.com.provider.test", False),
    ],
)
async def test_what_ses_replaces_is_not_signed(bench, host, is_ses):
    preparer = bench.preparer(bench.key())
    content = bench.content(HEAD + b"Date: old\r\nMessage-ID: <old@app.test>\r\n")
    await preparer.prepare(TO_MANY, content, MODERN, None)  # Its signature must not be used again.
    data = sent(await preparer.prepare(TO_MANY, content, MODERN, Route(hosts=(MailHost.read(host),))))
    assert bench.verifies(data)
    assert bench.verifies(data.replace(b"Date: old", b"Date: new")) == is_ses
    assert bench.verifies(data.replace(b"<old@", b"<new@")) == is_ses


async def test_a_route_rewrites_then_repairs_then_signs(bench):
    content = bench.content(b"DKIM-Signature: theirs\r\nFrom: cron@db1.lan\r\nX-Set: old\r\n", GERMAN)
    provider = route(rewrite_from="relay@app.test", headers={"X-Set": "new"})
    data = sent(await bench.preparer(bench.key()).prepare(MESSAGE, content, SEVEN_BIT, provider))
    assert bench.verifies(data) and data.isascii() and b"theirs" not in data
    assert parsed(data).get_all("X-Set") == ["new"] and parsed(data)["Reply-To"] == "cron@db1.lan"


async def test_signed_mail_gains_our_signature_and_nothing_else(bench):
    head = b"DKIM-Signature: theirs\r\n" + HEAD
    preparer = bench.preparer(bench.key())
    data = sent(await preparer.prepare(MESSAGE, bench.content(head, GERMAN), SEVEN_BIT, None))
    assert data.endswith(head + b"\r\n" + GERMAN) and bench.verifies(data)


def test_a_bad_route_header_is_refused_at_start():
    with pytest.raises(SettingsError, match=r"routes\[0\]: headers: X-Set has a line break"):
        load(Settings(hostname="relay.test", routes=(route(name="ses", headers={"X-Set": "a\nb"}),)))


@pytest.mark.parametrize(
    ("changes", "head", "is_signed"),
    [
        ({}, b"From: a@news.app.test\r\n", True),
        ({}, b"From: a@other.test\r\n", False),
        ({}, b"Subject: no author\r\n", False),
        ({}, HEAD + b"From: a@other.test\r\n", False),
        ({"user": "owner"}, HEAD, True),
        ({"user": "anyone"}, HEAD, True),
        ({"user": "tenant", "sender": "a@other.test"}, HEAD, False),
        ({"user": "removed", "sender": "a@other.test"}, HEAD, False),
        ({"user": "removed"}, HEAD, True),
        ({"user": "removed", "sender": "a@other.test", "options": Options(author_checked=True)}, HEAD, True),
        ({"options": Options(is_report=True)}, HEAD, False),
        ({"options": Options(is_report=True), "client": "", "user": "tenant"}, HEAD, True),
    ],
)
async def test_who_gets_a_signature(bench, changes, head, is_signed):
    users = {
        "owner": User(sender_domains=MailPatterns(["app.test"])),
        "tenant": User(sender_domains=MailPatterns(["other.test"])),
        "anyone": User(),
    }
    preparer = bench.preparer(bench.key(), users=users)
    arguments = replace(MESSAGE, **changes), bench.content(head), MODERN, None
    assert sent(await preparer.prepare(*arguments)).startswith(b"DKIM-Signature:") == is_signed


async def test_a_key_file_is_followed_through_loss_and_replacement(bench):
    key = bench.key()
    preparer, arguments = bench.preparer(key), (TO_MANY, bench.content(), MODERN, None)
    await preparer.prepare(*arguments)
    key.key.unlink()
    await asyncio.sleep(2 * LOOK_EVERY)
    with pytest.raises(ValueError, match="cannot read the DKIM key"):
        await preparer.prepare(*arguments)
    bench.key(kind="rsa")
    assert bench.verifies(sent(await preparer.prepare(*arguments)))


async def test_a_message_to_many_domains_is_signed_once_until_others_crowd_it_out(bench):
    preparer, content = bench.preparer(bench.key()), bench.content()
    first = await preparer.prepare(TO_MANY, content, MODERN, None)
    assert (await preparer.prepare(TO_MANY, content, SEVEN_BIT, None)).content is first.content
    for number in range(2, 300):
        await preparer.prepare(replace(TO_MANY, id=number), content, MODERN, None)
    assert (await preparer.prepare(TO_MANY, content, MODERN, None)).content is not first.content


async def test_a_temporary_file_is_shared_and_goes_with_its_last_user(bench):
    preparer, content = bench.preparer(), bench.content(body=GERMAN, in_file=True)
    one, two = await asyncio.gather(*(preparer.prepare(TO_MANY, content, SEVEN_BIT, None) for _ in range(2)))
    (path,) = bench.scratch.iterdir()
    one.discard()
    one.discard()
    assert leaves(sent(two)) == [GERMAN]
    two.discard()
    assert not path.exists()


async def test_a_lost_body_file_is_an_error_each_time_until_it_is_back(bench):
    preparer, content = bench.preparer(bench.key()), bench.content(in_file=True)
    Path(content.path).unlink()
    with pytest.raises(FileNotFoundError):
        await preparer.prepare(TO_MANY, content, MODERN, None)
    assert bench.verifies(sent(await preparer.prepare(TO_MANY, bench.content(in_file=True), MODERN, None)))


async def test_large_mail_holds_up_no_small_mail_and_leaves_no_file_when_cancelled(bench, monkeypatch):
    gate, repair = threading.Event(), reencoding.repair
    monkeypatch.setattr(
        reencoding, "repair", lambda *given, **named: gate.wait(30) and repair(*given, **named)
    )
    preparer, large = bench.preparer(bench.key()), bench.content(body=GERMAN, in_file=True)
    cancelled, behind = (
        asyncio.create_task(preparer.prepare(replace(MESSAGE, id=number), large, SEVEN_BIT, None))
        for number in (2, 3)
    )
    assert bench.verifies(sent(await preparer.prepare(MESSAGE, bench.content(), MODERN, None)))
    assert not cancelled.done()
    cancelled.cancel()
    gate.set()
    (await behind).discard()
    assert not list(bench.scratch.iterdir())
