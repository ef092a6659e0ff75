"""TLS contexts. One takes tens of milliseconds to make, so they are shared until their files change."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from relay.config.errors import blamed_on
from relay.config.settings import Listener
from relay.config.watched import Watched
from relay.delivery.tls.sessions import ResumingContext

_OP_LEGACY_SERVER_CONNECT: Final = 0x4  # The ssl module names it from Python 3.12.
# For TLS 1.2, best first. Python's own list lacks CBC with SHA-1 and RSA key exchange, which are all that
# many scanners and appliances have. Our order decides, so a newer client never gets them.
_SERVED: Final = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:kRSA+AESGCM:kRSA+AES:!AESCCM:!aNULL:@SECLEVEL=2"


class TlsContexts:
    """For the connections that we open."""

    def __init__(self, ca_file: Path | None) -> None:
        self._ca_file = ca_file
        self._contexts: dict[tuple[bool, Path | None, Path | None, bool], Watched[ResumingContext]] = {}

    def client(
        self,
        verify: bool,
        certificate: Path | None = None,
        key: Path | None = None,
        *,
        for_dane: bool = False,
    ) -> ResumingContext:
        """Raises ValueError, naming the file, if one has never been usable.

        DANE has contexts of its own, which are given no sessions: a resumed one lacks the host's chain.
        """
        watched = self._contexts.get((verify, certificate, key, for_dane))
        if watched is None:
            files = (self._ca_file if verify else None, certificate, key)
            watched = Watched(files, lambda: self._build(verify, certificate, key))
            self._contexts[verify, certificate, key, for_dane] = watched
        return watched.current()

    def _build(self, verify: bool, certificate: Path | None, key: Path | None) -> ResumingContext:
        context = _verifying(self._ca_file) if verify else _lenient()
        if certificate:
            _identify(context, certificate, key)
        return context


class ServerContext(Watched[ssl.SSLContext]):
    """For a listener. Raises ValueError, naming the file and the fix, if the pair is unusable at first."""

    def __init__(self, certificate: Path, key: Path | None, legacy: bool = False) -> None:
        super().__init__((certificate, key), lambda: _serving(certificate, key, legacy))


def server_contexts(listeners: Sequence[Listener]) -> list[ServerContext | None]:
    """One for each listener. Raises SettingsError."""
    contexts = []
    for number, listener in enumerate(listeners):
        with blamed_on(f"listeners[{number}]"):
            contexts.append(
                ServerContext(listener.certificate, listener.key, listener.legacy_tls)
                if listener.certificate
                else None
            )
    return contexts


def _serving(certificate: Path, key: Path | None, legacy: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # RFC 8996 bans TLS before 1.2. It signs with MD5 and SHA-1, which OpenSSL allows only at level 0.
    context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED if legacy else ssl.TLSVersion.TLSv1_2
    context.set_ciphers(f"{_SERVED}:@SECLEVEL=0" if legacy else _SERVED)
    context.options |= ssl.OP_NO_RENEGOTIATION
    _identify(context, certificate, key)
    return context


def _verifying(ca_file: Path | None) -> ResumingContext:
    # Not create_default_context, whose strictness depends on the version of Python.
    context = ResumingContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # RFC 8461 §7.2.
    context.hostname_checks_common_name = False  # RFC 8461 §4.2.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Whatever is listed is trusted, root or not.
    if ca_file is None:
        context.load_default_certs()
        return context
    _check_readable(ca_file)
    try:
        context.load_verify_locations(ca_file)
    except ssl.SSLError:
        raise ValueError(f"{ca_file} holds no usable certificate; it must be in PEM form") from None
    return context


def _lenient() -> ResumingContext:
    """The alternative is plain text, so weak encryption is better than a failed handshake (RFC 7435 §3)."""
    context = ResumingContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
    context.set_ciphers("DEFAULT:!RC4:@SECLEVEL=0")  # RFC 7465 bans RC4 even here.
    context.options |= _OP_LEGACY_SERVER_CONNECT
    return context


def _identify(context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
    key_file = key or certificate

    def refuse_passphrase() -> str:  # Without this, OpenSSL would ask the terminal.
        raise ValueError(f"the key in {key_file} has a passphrase; remove it with `openssl pkey`")

    _check_readable(certificate)
    _check_readable(key_file)
    try:
        context.load_cert_chain(certificate, key_file, refuse_passphrase)
    except ssl.SSLError as error:
        raise ValueError(_explain(error, certificate, key_file)) from None


def _explain(error: ssl.SSLError, certificate: Path, key: Path) -> str:
    if b"CERTIFICATE-----" not in certificate.read_bytes():
        return f"{certificate} holds no certificate; it must be in PEM form"
    if b"PRIVATE KEY-----" not in key.read_bytes():
        return f"{key} holds no private key; set `key` to the PEM file that does"
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return f"the key in {key} is not the key of the first certificate in {certificate}; use its own"
    why = (error.reason or "damaged PEM").lower().replace("_", " ")
    return f"cannot use {certificate} with the key in {key} ({why}); issue the pair again"


def _check_readable(path: Path) -> None:
    """OpenSSL's own error would not say which file it was."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; check its path and permissions") from None
