"""DKIM keys and signatures: RFC 6376, with RFC 8301's key sizes and RFC 8463's Ed25519."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import starmap
from operator import itemgetter
from pathlib import Path
from typing import Final, Literal, NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_der_private_key,
    load_der_public_key,
    load_pem_private_key,
)

from relay.config.settings import DkimKey
from relay.config.watched import Watched
from relay.core.mime.canonical import canonical_field
from relay.core.mime.headers import fields

PrivateKey = rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey

RSA_BITS: Final = range(1024, 4097)  # What every verifier must take, RFC 8301 §3.2.
# These are listed once more than they occur, so that adding one breaks the signature (RFC 6376 §8.15).
_OVERSIGNED: Final = tuple(b"from reply-to to cc subject date content-type".split())
_SIGNED: Final = frozenset(_OVERSIGNED).union(
    b"sender message-id in-reply-to references mime-version content-transfer-encoding content-disposition "
    b"resent-date resent-from resent-sender resent-to resent-cc resent-message-id auto-submitted "
    b"list-id list-help list-subscribe list-post list-owner list-archive feedback-id cfbl-address "
    b"cfbl-feedback-id list-unsubscribe list-unsubscribe-post".split()  # The last two: RFC 8058 §4.
)
LOOK_EVERY: Final = 0.05  # Seconds. A look at a key's file for every message would slow signed mail by 2%.
_NAMES_A_LINE: Final = 5
_SIGNATURE_WIDTH: Final = 72
_FIX: Final = "make a new one with `relay dkim-key`"


class UnusableKey(ValueError):
    """Mail should be signed with a key that cannot be used just now."""


def generate_key(
    kind: Literal["rsa", "ed25519"] = "rsa", bits: int = 2048, *, as_der: bool = False
) -> tuple[bytes, str]:
    """A private key in PEM or DER, and the value of its TXT record. `bits` is for RSA only."""
    if kind == "rsa" and bits not in RSA_BITS:
        raise ValueError(f"an RSA key for DKIM has 1024 to 4096 bits, not {bits}; 2048 is usual")
    key = rsa.generate_private_key(65537, bits) if kind == "rsa" else ed25519.Ed25519PrivateKey.generate()
    encoding = Encoding.DER if as_der else Encoding.PEM
    return key.private_bytes(encoding, PrivateFormat.PKCS8, NoEncryption()), dns_record(key)


def dns_record(key: PrivateKey) -> str:
    """The TXT value for SELECTOR._domainkey.DOMAIN. A zone file needs it in strings of 255 bytes at most."""
    if isinstance(key, rsa.RSAPrivateKey):
        kind, public = "rsa", key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    else:
        kind, public = "ed25519", key.public_key().public_bytes_raw()
    return f"v=DKIM1; k={kind}; p={b64encode(public).decode()}"


def tags_of(record: str) -> dict[str, str]:
    """RFC 6376 §3.2. No value that is read here has white space that matters."""
    return {
        name: value for name, _, value in (tag.partition("=") for tag in "".join(record.split()).split(";"))
    }


def why_unverifiable(own_record: str, texts: Sequence[str]) -> str:
    """Why receivers cannot verify a key's signatures by these TXT records. Empty if they can."""
    records = [tags for tags in map(tags_of, texts) if "p" in tags]
    if not records:
        return "No key is published."
    if len(records) > 1:  # RFC 6376 §3.6.2.2
        return f"{len(records)} keys are published, and a receiver may take any."
    published, own = records[0], tags_of(own_record)
    if not published["p"]:
        return "The record says that the key is revoked."
    if published["p"] != own["p"] and not (own["k"] == "rsa" and _is_same_rsa_key(own["p"], published["p"])):
        return "The published key is not the one that signs."
    if (
        published.get("v", "DKIM1") != "DKIM1"
        or published.get("k", "rsa") != own["k"]
        or "sha256" not in published.get("h", "sha256").split(":")
    ):
        return "The record's v, k or h tag rules out the relay's signatures."
    return ""


def _is_same_rsa_key(one: str, other: str) -> bool:
    """RFC 6376 §3.6.1 names PKCS #1 for RSA keys, though nearly all are published in the X.509 form."""
    try:
        return load_der_public_key(b64decode(one)) == load_der_public_key(b64decode(other))
    except (ValueError, UnsupportedAlgorithm):
        return False


def key_from_der(data: bytes) -> PrivateKey:
    """For a key that `generate_key` made and that is known to be intact, so it is not checked."""
    key = load_der_private_key(data, None, unsafe_skip_rsa_key_validation=True)
    assert isinstance(key, PrivateKey)
    return key


def load_key(path: Path) -> PrivateKey:
    """Raises ValueError, naming the file and the fix."""
    try:
        # The library's check spends tens of milliseconds on proving primes; `_is_sound` does the rest.
        key = load_pem_private_key(path.read_bytes(), None, unsafe_skip_rsa_key_validation=True)
    except OSError as error:
        raise ValueError(
            f"cannot read the DKIM key {path}: {error.strerror}; check its path and permissions, or {_FIX}"
        ) from None
    except TypeError:
        raise ValueError(
            f"the DKIM key {path} has a passphrase; remove that with `openssl pkey`, or {_FIX}"
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError(f"the DKIM key {path} is not a private key in PEM; {_FIX}") from None
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return key
    if not isinstance(key, rsa.RSAPrivateKey):
        raise ValueError(f"the DKIM key {path} is neither RSA nor Ed25519; {_FIX}")
    if key.key_size < RSA_BITS.start:
        raise ValueError(f"the DKIM key {path} has {key.key_size} bits, too few for receivers; {_FIX}")
    if not _is_sound(key):
        raise ValueError(f"the DKIM key {path} is damaged; restore it, or {_FIX}")
    return key


def _is_sound(key: rsa.RSAPrivateKey) -> bool:
    """RFC 8017 §3.2's equations hold, so OpenSSL may use the key; and then a signature verifies."""
    private = key.private_numbers()
    p, q, public = private.p, private.q, private.public_numbers
    if not (
        min(p, q, public.e) > 2
        and p * q == public.n
        and public.n % 2
        and public.e * private.dmp1 % (p - 1) == 1 == public.e * private.dmq1 % (q - 1)
        and (private.d % (p - 1), private.d % (q - 1)) == (private.dmp1, private.dmq1)
        and q * private.iqmp % p == 1
    ):
        return False
    try:
        key.public_key().verify(_sign(key, b""), b"", padding.PKCS1v15(), SHA256())
    except (InvalidSignature, ValueError):
        return False
    return True


def _sign(key: PrivateKey, data: bytes) -> bytes:
    if isinstance(key, rsa.RSAPrivateKey):
        return key.sign(data, padding.PKCS1v15(), SHA256())
    return key.sign(hashlib.sha256(data).digest())  # RFC 8463 §3.


class Signer:
    """One version of one key."""

    def __init__(self, domain: str, selector: str, key: PrivateKey) -> None:
        self._key = key
        algorithm = "rsa-sha256" if isinstance(key, rsa.RSAPrivateKey) else "ed25519-sha256"
        self._opening = (
            f"DKIM-Signature: v=1; a={algorithm}; c=relaxed/relaxed;\r\n d={domain}; s={selector};"
        )

    def field(self, covered: "Covered", body_hash: bytes, now: float) -> bytes:
        unsigned = b"%s t=%d;\r\n h=%s;\r\n bh=%s;\r\n b=" % (
            self._opening.encode(),
            now,
            covered.names,
            b64encode(body_hash),
        )
        value = b64encode(_sign(self._key, covered.text + canonical_field(b"dkim-signature", unsigned)))
        lines = [value[at : at + _SIGNATURE_WIDTH] for at in range(0, len(value), _SIGNATURE_WIDTH)]
        return unsigned + b"\r\n ".join(lines) + b"\r\n"


class Covered(NamedTuple):
    """What a signature covers of a head."""

    names: bytes  # For the h= tag.
    text: bytes

    @classmethod
    def of(cls, head: bytes, left_out: Collection[bytes] = ()) -> "Covered":
        # Fields with one name are taken from the bottom up, RFC 6376 §5.4.2.
        signed = [pair for pair in reversed(fields(head)) if pair[0] in _SIGNED and pair[0] not in left_out]
        names = _listed(tuple(map(itemgetter(0), signed)), tuple(left_out))
        return cls(names, b"\r\n".join([*starmap(canonical_field, signed), b""]))


@lru_cache(maxsize=64)  # An application's messages have the same fields.
def _listed(signed: tuple[bytes, ...], left_out: tuple[bytes, ...]) -> bytes:
    names = [*signed, *(name for name in _OVERSIGNED if name not in left_out)]
    lines = [b":".join(names[at : at + _NAMES_A_LINE]) for at in range(0, len(names), _NAMES_A_LINE)]
    return b":\r\n ".join(lines)


def signed(
    head: bytes, body_hash: bytes, signers: Sequence[Signer], now: float, left_out: Collection[bytes] = ()
) -> bytes:
    """The head under one signature from each signer. The fields named in `left_out` are not signed."""
    covered = Covered.of(head, left_out)
    return b"".join([signer.field(covered, body_hash, now) for signer in signers]) + head


class KeyFile:
    """A key in the settings. It is read again when its file changes; one that was removed may be revoked."""

    def __init__(self, setting: DkimKey) -> None:
        self.setting = setting
        self.fault = ""  # Why it could not be used when it was last wanted.
        self._watched: Watched[Signer] | None = None
        self.if_usable()

    def current(self) -> Signer:
        """Raises UnusableKey while the file holds no key."""
        try:
            self._watched = self._watched or Watched(
                [self.setting.key], self._load, every=LOOK_EVERY, keep_last_good=False
            )
            signer, self.fault = self._watched.current(), ""
        except ValueError as error:
            self.fault = str(error)
            raise UnusableKey(self.fault) from None
        return signer

    def if_usable(self) -> Signer | None:
        with suppress(UnusableKey):
            return self.current()
        return None

    def _load(self) -> Signer:
        return Signer(self.setting.domain, self.setting.selector, load_key(self.setting.key))
