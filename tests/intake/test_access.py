"""TLS, logins and PROXY headers: who may relay, and that nobody else does."""

import base64
import socket
import ssl
import struct

import pytest

from tests.intake.client import ENVELOPE, HASH, PASSWORD, STRANGERS, plain

STARTTLS, IMPLICIT = 0, 1
BOTH_LOOPS = pytest.mark.parametrize("uvloop", [True, False])


@pytest.fixture
def relay_settings(pki):
    listener = STRANGERS | {"certificate": pki.file("relay.test")}
    return {
        "listeners": [listener | {"tls": "starttls"}, listener | {"tls": "implicit"}],
        "users": {"app": {"password_hash": HASH}},
        "postmaster": "ops@example.com",
        "feedback": {"domain": "bounces.example.com"},
    }


@pytest.fixture
def secure(connect, pki):
    return lambda relay, **options: connect(relay, IMPLICIT, tls=pki.verifying(), **options)


@BOTH_LOOPS
@pytest.mark.parametrize("listener", [STARTTLS, IMPLICIT])
def test_a_login_under_tls_may_relay(start_relay, connect, secure, pki, uvloop, listener):
    relay = start_relay(uvloop=uvloop)
    client = secure(relay) if listener == IMPLICIT else connect(relay)
    if listener == STARTTLS:
        assert "AUTH" not in client.extensions and client.code(plain()) == 538
        client.starttls(pki.verifying())
    assert "AUTH PLAIN LOGIN" in client.extensions and "STARTTLS" not in client.extensions
    assert [client.code(c) for c in ("STARTTLS", plain(), plain())] == [503, 235, 503]
    body = b"\r\n" + (b"x" * 76 + b"\r\n") * 30_000
    assert client.submit(body).startswith("250")
    raw = relay.wait_for_mail().raw
    assert b" with ESMTPSA " in raw and raw.endswith(body)
    assert client.code("QUIT") == 221


def test_login_in_steps_and_its_mistakes(relay, secure):
    client = secure(relay)
    user, password = base64.b64encode(b"app"), base64.b64encode(PASSWORD.encode())
    other = b"AUTH PLAIN " + base64.b64encode(f"root\0app\0{PASSWORD}".encode())
    steps = {"AUTH": 504, "AUTH CRAM-MD5": 504, "AUTH PLAIN !": 501, "AUTH PLAIN é": 501, other: 501}
    steps |= {"AUTH PLAIN": 334, "*": 501, "MAIL FROM:<>": 250, plain(): 503, "RSET": 250}
    steps |= {"auth login": 334, user: 334, password: 235}
    assert {step: client.code(step) for step in steps} == steps


@pytest.mark.parametrize(
    ("user", "password"), [("app", "wrong"), ("app", ""), ("nobody", PASSWORD), ("", "")]
)
def test_a_wrong_login_opens_nothing(relay, secure, user, password):
    assert secure(relay).codes(plain(user, password) + b"\r\n" + ENVELOPE, 3) == [535, 250, 550]


def test_guessing_is_throttled_for_that_client_only(relay, secure):
    for _ in range(2):
        client = secure(relay)
        client.send((plain(password="guess") + b"\r\n") * 9)
        assert client.rest() == [535] * 5 + [421]
    assert secure(relay).code(plain()) == 454
    assert secure(relay, source="127.0.0.2").code(plain()) == 235
    relay.advance("2m")
    assert secure(relay).code(plain()) == 235


def test_a_throttled_client_gets_no_free_guesses_at_a_password_that_is_in_use(relay, secure):
    def attempts(logins):
        batches = [logins[start : start + 5] for start in range(0, len(logins), 5)]
        return [code for b in batches for code in secure(relay).codes(b"\r\n".join(b) + b"\r\n", len(b))]

    assert attempts([plain()]) == [235]
    assert attempts([plain(f"user{n}") for n in range(35)]) == [535] * 30 + [454] * 5
    assert attempts([plain()]) == [235]  # A neighbour of the broken client.
    assert attempts([plain(password=f"guess{n}") for n in range(10)] + [plain()]) == [454] * 11


@pytest.mark.relay(users={"app": {"sender_domains": ["example.com"], "class": "bulk", "rate": "2/m"}})
def test_a_users_domains_class_and_rate(relay, secure):
    client = secure(relay)
    client.ask(plain())
    assert client.ask("MAIL FROM:<a@example.org>").startswith("550 5.7.1")
    assert [client.submit()[:3] for _ in range(2)] == ["250"] * 2
    assert client.ask("MAIL FROM:<a@example.com>").startswith("451 4.7.1")
    relay.advance("62s")
    client.submit()
    assert [(e.user, e.mail_class) for e in relay.events("accepted")] == [("app", "bulk")] * 3


@pytest.mark.relay(users={"app": {"sender_domains": ["example.com"]}})
def test_a_from_field_that_can_be_read_as_another_domains_is_refused(relay, secure):
    client = secure(relay)
    client.ask(plain())
    expected = {
        b"boss@x.test <a@example.com>": "550",
        b"boss@x.test a@example.com": "550",
        b"boss@x.test:a@example.com;": "550",
        b"<boss@x.test:a@example.com>": "550",
        b"<boss@(c)x.test <a@example.com>": "550",
        b'"boss@x.test" <a@example.com>': "250",
        b"a@example.com (for boss@x.test)": "250",
        b"a@Example.com <a@example.com>": "250",
    }
    for author, code in expected.items():
        assert client.codes(ENVELOPE + b"DATA\r\n", 3) == [250, 250, 354]
        assert client.ask(f"From: {author.decode()}\r\n\r\nHi\r\n.")[:3] == code, author


def test_a_user_who_is_removed_stops_at_once(relay, secure):
    client = secure(relay)
    client.ask(plain())
    relay.reload(users={"app": None})
    assert client.codes(ENVELOPE, 2) == [530, 503]


@pytest.mark.relay(listeners=[{"auth_without_tls": True, "trusted_networks": ["127.0.0.1"]}])
def test_a_login_in_the_clear_is_for_trusted_networks_only(relay, connect):
    assert [connect(relay, source=ip).code(plain()) for ip in ("127.0.0.1", "127.0.0.2")] == [235, 538]


@BOTH_LOOPS
def test_nothing_said_before_starttls_counts_after_it(start_relay, connect, pki, uvloop):
    client = connect(start_relay(uvloop=uvloop))
    early = b"MAIL FROM:<>\r\nSTARTTLS\r\nEHLO x\r\n" + plain() + b"\r\n" + ENVELOPE
    assert client.codes(early, 2) == [250, 220]
    client.secure(pki.verifying())
    assert client.codes(b"RCPT TO:<postmaster>\r\nMAIL FROM:<>\r\nEHLO x\r\n" + ENVELOPE, 5) == [
        503, 503, 250, 250, 550,
    ]  # fmt: skip


@BOTH_LOOPS
@pytest.mark.parametrize("listener", [STARTTLS, IMPLICIT])
@pytest.mark.parametrize("instead", [b"", b"EHLO plain text\r\n", b"\x16\x03\x01\x02"])
def test_a_failed_handshake_frees_the_connection(start_relay, connect, uvloop, listener, instead):
    relay = start_relay(uvloop=uvloop)
    client = connect(relay, listener, greet=listener == STARTTLS)
    if listener == STARTTLS:
        client.ask("STARTTLS")
    relay.until(lambda: relay.app.listeners.conversations)
    client.send(instead)
    client.socket.shutdown(socket.SHUT_WR)
    assert not client.socket.recv(1000).startswith(b"2")
    relay.until(lambda: not relay.app.listeners.conversations)


@BOTH_LOOPS
def test_a_stop_does_not_wait_for_a_stalled_handshake(start_relay, connect, uvloop):
    relay = start_relay(uvloop=uvloop, stop_timeout="1h")
    clients = [connect(relay), connect(relay, IMPLICIT, greet=False)]
    clients[0].ask("STARTTLS")
    relay.until(lambda: len(relay.app.listeners.conversations) == 2)
    relay.stop()
    assert [client.rest() for client in clients] == [[], []]


def test_a_stranger_cannot_relay_by_any_form_of_address(relay, connect):
    forms = [
        "ana@example.net", "ana", "ana@relay.test", "ana%example.net@relay.test",
        "example.net!ana@relay.test",
        '"ana@example.net"@relay.test', '"ana@example.net"', "@relay.test:ana@example.net", "ana@[127.0.0.1]",
        "ana@example.net@relay.test", "postmaster@example.net", "postmaster@relay.test.example.net",
        "postmaster@relay.test@example.net", "postmaster%example.net@relay.test", "ana@bounces.example.com",
        f"b-{'0' * 16}-{'0' * 20}@bounces.example.com",
    ]  # fmt: skip
    for form in forms:
        commands = f"MAIL FROM:<app@example.com> AUTH=app\r\nRCPT TO:<{form}>\r\nDATA\r\n"
        assert connect(relay).codes(commands.encode(), 3) in ([250, 550, 503], [250, 501, 503]), form
    assert not relay.events()


def test_a_strangers_mail_to_the_postmaster_steers_nothing_and_never_bounces(relay, connect):
    relay.sink.on("end", "550 5.7.1 No")
    envelope = b"MAIL FROM:<victim@example.org>\r\nRCPT TO:<PostMaster> NOTIFY=SUCCESS,FAILURE\r\n"
    connect(relay).submit(b"X-Relay-Class: urgent\r\n\r\nHi\r\n", envelope)
    relay.advance("1h")
    assert {(o.sender, o.recipient) for o in relay.sink.offers} == {("", "ops@example.com")}
    assert relay.rows()[0].message.mail_class == "default"


def version_2(address, command=1):
    tail = socket.inet_aton(address) + bytes(8) + b"\x04\x00\x01x"
    return b"\r\n\r\n\0\r\nQUIT\n" + struct.pack("!BBH", 0x20 | command, 0x11, len(tail)) + tail


def version_1(address):
    return b"PROXY TCP4 %b 127.0.0.1 4000 25\r\n" % address.encode()


@pytest.fixture
def behind_a_balancer(start_relay, relay_settings):
    trust = {"proxy_from": ["127.0.0.1"], "trusted_networks": ["127.0.0.1", "10.0.0.0/8"]}
    listeners = [listener | trust for listener in relay_settings["listeners"]]
    return lambda **options: start_relay(listeners=listeners, **options)


@BOTH_LOOPS
@pytest.mark.parametrize("header", [version_1, version_2])
def test_the_client_behind_a_balancer_is_judged_also_under_tls(
    behind_a_balancer, connect, secure, pki, header, uvloop
):
    relay = behind_a_balancer(uvloop=uvloop)
    for address, code in [("10.1.2.3", 250), ("192.0.2.1", 550)]:
        client = connect(relay, first=header(address))
        client.starttls(pki.verifying())
        assert client.codes(ENVELOPE, 2) == [250, code]
        assert secure(relay, first=header(address)).codes(ENVELOPE, 2) == [250, code]
    secure(relay, first=header("10.1.2.3")).submit()
    assert b"([10.1.2.3])" in relay.wait_for_mail().raw


def test_no_header_lends_the_balancers_own_trust(behind_a_balancer, connect):
    relay = behind_a_balancer()
    for nameless in (b"PROXY UNKNOWN\r\n", version_2("10.0.0.1", command=0)):
        assert connect(relay, first=nameless).codes(ENVELOPE, 2) == [250, 550]
    for broken in (b"EHLO app.test\r\n", b"PROXY TCP4\r\n", b"PROXY " + b"x" * 200, version_1("10.0.0.256")):
        assert connect(relay, first=broken, greet=False).rest() == []
    client = connect(relay, first=version_1("192.0.2.1"))
    assert client.codes(version_1("10.0.0.1") + ENVELOPE, 3) == [500, 250, 550]


def test_only_a_listed_balancer_is_believed(behind_a_balancer, connect, secure):
    relay = behind_a_balancer()
    client = connect(relay, source="127.0.0.2", first=version_1("10.0.0.1"), greet=False)
    assert client.codes(b"EHLO x\r\n" + ENVELOPE, 5) == [220, 500, 250, 250, 550]
    with pytest.raises((ssl.SSLError, ConnectionError)):
        secure(relay, source="127.0.0.2", first=version_2("10.0.0.1"))


def test_no_password_reaches_the_log(relay, connect, secure, caplog):
    caplog.set_level("DEBUG")
    encoded = base64.b64encode(PASSWORD.encode())
    connect(relay).codes(b"AUTH LOGIN\r\n%b\r\n%b\r\n" % (encoded, plain()), 3)
    secure(relay).codes(b"%b\r\n%b\r\n" % (plain(PASSWORD, "app"), plain()), 2)
    logged = (relay.log_text() + caplog.text).lower()
    assert "login.failed" in logged
    assert not any(s.lower() in logged for s in (PASSWORD, encoded.decode(), plain()[11:].decode(), HASH))
