"""What devices and old scripts get wrong is mended where its meaning is plain."""

import base64
import logging
import ssl
import subprocess
import sys

import pytest

from tests.intake.client import ENVELOPE, HASH, PASSWORD, STRANGERS, plain

MARK = "\ufeff".encode()


@pytest.mark.parametrize(
    ("given", "name", "sent"),
    [
        (b"", "From", "app@example.com"),
        (b"From:\r\n", "From", "app@example.com"),
        (b"From: <>\r\n", "From", "app@example.com"),
        (b"From: app@\r\n", "From", "app@example.com"),
        (b"From: Shop <@shop.test>\r\n", "From", "Shop <app@example.com>"),
        (b'From: "root@web1" <root>\r\n', "From", '"root@web1" <app@example.com>'),
        (b"From: app\r\n", "From", "app@example.com"),
        (b"From: root (Cron Daemon)\r\n", "From", "Cron Daemon <app@example.com>"),
        (b'From: "Backup server"\r\n', "From", "Backup server <app@example.com>"),
        (b"From:\r\nFrom: a@x.test\r\n", "From", "a@x.test"),
        (b"Message-ID: 17.4@app.test\r\n", "Message-ID", "<17.4@app.test>"),
        (b"Message-ID:\r\n <<17@app.test>>\r\n", "Message-ID", "<17@app.test>"),
        (b"Message-ID: 17\r\n", "Message-ID", "<17@relay.test>"),
        (b"Message-ID: <>\r\n", "Message-ID", "<{id}@relay.test>"),
        (b"Message-ID: \r\n", "Message-ID", "<{id}@relay.test>"),
    ],
)
def test_a_required_field_is_mended(relay, connect, given, name, sent):
    queue_id = connect(relay).submit(given + b"X-Relay-Tag: kept\r\n\r\nHi\r\n").split()[-1]
    assert relay.wait_for_mail().parsed.get_all(name) == [sent.format(id=queue_id)]
    assert relay.events("accepted", tag="kept")


def test_an_empty_date_is_replaced(relay, connect):
    connect(relay).submit(b"Date: \r\n \r\n\r\nHi\r\n")
    [date] = relay.wait_for_mail().parsed.get_all("Date")
    assert date.datetime


@pytest.mark.parametrize(
    "head",
    [
        MARK + b"Subject: Report\r\nBcc: hidden@x.test\r\n",
        MARK * 2 + b"Bcc: hidden@x.test\r\nSubject: Report\r\n",
        b"Subject: Report\r\n" + MARK + b"Bcc: hidden@x.test\r\n",
        MARK + b"From app Fri\r\nSubject: Report\r\nBcc: hidden@x.test\r\n",
        MARK.decode("latin-1").encode() + b"Subject: Report\r\nBcc: hidden@x.test\r\n",
    ],
)
def test_a_byte_order_mark_does_not_end_the_header(relay, connect, head):
    connect(relay).submit(head + b"\r\n" + MARK + b"Hi\r\n")
    mail = relay.wait_for_mail()
    assert mail.subject == "Report" and b"hidden" not in mail.raw
    assert mail.raw.endswith(b"\r\n\r\n" + MARK + b"Hi\r\n") and mail.raw.count(MARK) == 1


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_a_message_in_a_wide_encoding_is_refused(relay, connect, codec):
    message = "\ufeffBcc: hidden@x.test\r\n\r\nHi".encode(codec)
    assert connect(relay).submit(message + b"\r\n").startswith("554 5.6.0")


def test_untidy_envelope_addresses_are_delivered(relay, connect):
    connect(relay).submit(envelope=b"MAIL FROM:App <app@example.com.>\r\nRCPT TO:<<ta..ro@example.net>>\r\n")
    mail = relay.wait_for_mail()
    assert (mail.sender, mail.recipients) == ("app@example.com", ['"ta..ro"@example.net'])


def test_only_a_trusted_client_may_skip_the_greeting(start_relay, connect):
    relay = start_relay(listeners=[{}, STRANGERS])
    assert connect(relay, 0, greet=False).codes(ENVELOPE, 3) == [220, 250, 250]
    assert connect(relay, 1, greet=False).codes(ENVELOPE, 3) == [220, 503, 503]


@pytest.mark.parametrize("cipher", ["ECDHE-ECDSA-AES128-SHA", "ECDHE-ECDSA-AES128-SHA:AESGCM"])
def test_an_old_device_uses_tls_and_does_not_greet_again(start_relay, connect, pki, cipher):
    listener = STRANGERS | {"certificate": pki.file("relay.test"), "tls": "starttls"}
    client = connect(start_relay(listeners=[listener], users={"app": {"password_hash": HASH}}))
    context = pki.verifying()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(cipher)
    assert client.code("STARTTLS") == 220
    client.secure(context)
    assert ("GCM" in client.socket.cipher()[0]) == ("GCM" in cipher)
    assert client.code(plain()) == 235 and client.submit().startswith("250")


@pytest.mark.relay(any_login=False)
def test_no_line_from_a_client_reaches_the_applications_log(relay, connect, caplog):
    caplog.set_level(logging.DEBUG)
    secret = base64.b64encode(PASSWORD.encode())
    assert connect(relay).codes(b"AUTH LOGIN\r\n%b\r\nNOOP %b\r\n" % (secret, secret), 3) == [502, 500, 250]
    assert secret.decode().lower() not in (caplog.text + relay.log_text()).lower()


def test_importing_the_relay_changes_no_global_state():
    program = """
import csv, gc, importlib, logging, os, pkgutil, signal, socket, sqlite3, aiosmtpd.smtp, relay
def state():
    loggers = [logging.getLogger(name) for name in ("", "http", "mail.log", "mail.debug", "asyncio")]
    return (
        [(one.disabled, one.level, one.handlers[:], one.filters[:], one.propagate) for one in loggers],
        dict(vars(aiosmtpd.smtp)), dict(vars(aiosmtpd.smtp.SMTP)), dict(os.environ), gc.get_threshold(),
        signal.getsignal(signal.SIGTERM), socket.getdefaulttimeout(), csv.field_size_limit(),
        dict(sqlite3.adapters),
    )
before = state()
for module in pkgutil.walk_packages(relay.__path__, "relay."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
changed = [(old, new) for old, new in zip(before, state()) if old != new]
assert not changed, changed
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
