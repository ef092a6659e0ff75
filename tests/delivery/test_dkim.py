import subprocess
from functools import cache

import dkim as dkimpy
import pytest
from cryptography.hazmat.primitives import serialization as ser
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from relay.clock import Clock
from relay.config.settings import DkimKey, Settings
from relay.core.mime.canonical import body_hash
from relay.delivery import dkim
from relay.users.directory import Directory
from relay.users.keyring import Keyring
from tests.core.letters import longest_line, stuff
from tests.programs import require

HEAD = (
    b"Received: by relay.test\r\nFROM:  App <app@app.test> \r\nTo: a@one.test,\r\n\tb@one.test\r\n"
    b"Cc: c@one.test\r\nCc: d@one.test\r\nSubject:\r\nList-Unsubscribe: <https://app.test/u>\r\n"
    b"List-Unsubscribe-Post: List-Unsubscribe=One-Click\r\n"
)
BODIES = [b"", b"\r\n\r\n", b"a  b\t \r\n \r\n\r\n", b".\r\n..dots\r\n", "Grüße\r\n".encode()]
KINDS = ["rsa", "ed25519"]
generated = cache(dkim.generate_key)


def signed(kind, body=b"Hi\r\n"):
    signer = dkim.Signer("app.test", "s1", ser.load_pem_private_key(generated(kind)[0], None))
    return dkim.signed(HEAD, body_hash([stuff(body)]), [signer], 1_700_000_000) + b"\r\n" + body


def verifies(data, kind):
    return dkimpy.verify(data, dnsfunc=lambda *_, **__: generated(kind)[1].encode())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", BODIES)
def test_dkimpy_verifies(kind, body):
    data = signed(kind, body)
    assert verifies(data, kind) and longest_line(data) <= 78


@pytest.mark.parametrize("kind", KINDS)
def test_opendkim_verifies(kind, tmp_path):
    program = require("opendkim")
    (tmp_path / "keys").write_text(f"s1._domainkey.app.test {generated(kind)[1]}\n")
    (tmp_path / "conf").write_text(f"Mode v\nTestPublicKeys {tmp_path}/keys\n")

    def verdict(data):
        (tmp_path / "mail").write_bytes(data)
        words = [program, "-x", tmp_path / "conf", "-t", tmp_path / "mail"]
        return subprocess.run(words, capture_output=True, text=True, timeout=30).stdout

    for body in BODIES:
        assert "succeeded" in verdict(signed(kind, body))
    assert "failed" in verdict(signed(kind) + b"more\r\n")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"Hi", b"Ho"),
        (b"app.test/u", b"evil.test/u"),
        (b"One-Click", b"No-Click"),
        (b"Received:", b"From: boss@app.test\r\nReceived:"),
        (b"Received:", b"Reply-To: x@evil.test\r\nReceived:"),
        (b"Received:", b"Subject: Pay now\r\nReceived:"),
    ],
)
def test_tampering_breaks_the_signature(old, new):
    signature, mark, rest = signed("ed25519").partition(b"Received:")
    assert not verifies(signature + (mark + rest).replace(old, new), "ed25519")


def pem(key, encryption=None):
    return key.private_bytes(ser.Encoding.PEM, ser.PrivateFormat.PKCS8, encryption or ser.NoEncryption())


def rsa_key(p, q, skew=0):
    d = pow(65537, -1, (p - 1) * (q - 1))
    public = rsa.RSAPublicNumbers(65537, p * q)
    numbers = rsa.RSAPrivateNumbers(p, q, d, d % (p - 1) + skew, d % (q - 1), pow(q, -1, p), public)
    return numbers.private_key(unsafe_skip_rsa_key_validation=True)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: None, "cannot read"),
        (lambda: b"v=DKIM1; p=", "not a private key"),
        (lambda: pem(ec.generate_private_key(ec.SECP256R1())), "neither RSA nor Ed25519"),
        (lambda: pem(rsa_key(2**521 - 1, 2**607 - 1), ser.BestAvailableEncryption(b"x")), "passphrase"),
        (lambda: pem(rsa_key(2**521 - 1, 2**127 - 1)), "too few"),
        (lambda: pem(rsa_key(2**521 - 1, 2**607 - 1, skew=2)), "damaged"),
        (lambda: pem(rsa_key(2**521 - 1, 3 * (2**607 - 1))), "damaged"),
    ],
)
def test_a_bad_key_names_its_file_and_the_fix(tmp_path, make, complaint):
    path = tmp_path / "s1.pem"
    if content := make():
        path.write_bytes(content)
    with pytest.raises(ValueError, match=complaint) as refusal:
        dkim.load_key(path)
    assert str(path) in str(refusal.value) and "relay dkim-key" in str(refusal.value)


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_file_gives_back_its_record_even_with_crlf_line_ends(kind, tmp_path):
    key, record = generated(kind)
    (tmp_path / "s1.pem").write_bytes(key.replace(b"\n", b"\r\n"))
    assert dkim.dns_record(dkim.load_key(tmp_path / "s1.pem")) == record


def test_a_weak_key_is_not_made():
    with pytest.raises(ValueError, match="1024 to 4096"):
        dkim.generate_key("rsa", 512)


def test_the_nearest_domain_with_keys_signs(tmp_path):
    path = tmp_path / "s1.pem"
    path.write_bytes(generated("ed25519")[0])
    domains = ["app.test", "app.test", "news.app.test"]
    keys = tuple(DkimKey(domain=domain, selector="s1", key=path) for domain in domains)
    settings = Settings(hostname="relay.test", dkim=keys)
    keyring = Keyring(lambda: settings, Clock(), Directory(lambda: settings, store=None))
    asked = ["app.test", "a.b.app.test", "eu.news.app.test", "notapp.test", "test", ""]
    assert [len(keyring.source_for(domain)) for domain in asked] == [2, 2, 1, 0, 0, 0]
