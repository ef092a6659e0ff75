"""sendmail's connection to the relay. It uses smtplib because asyncio takes too long to import."""

import base64
import contextlib
import os
import smtplib
import socket
import ssl
from collections.abc import Iterator
from typing import Final

from relay.cli.sendmail.options import TRY_AGAIN, Failure
from relay.config.sendmail import Sendmail
from relay.core.address import parse_domain

_CONNECT_TIMEOUT: Final = 30
LONGEST_REPLY: Final = 600  # RFC 5321 §4.5.3.2.6
_TIMEOUT_WITH_SPOOL: Final = 10  # For each step. The spool serves a waiting program better than patience.


def refusal(what: str, code: int, text: bytes, status: int) -> Failure:
    if not 500 <= code <= 599:
        status = TRY_AGAIN
    elif text.startswith(b"5.7."):
        status = os.EX_NOPERM
    return Failure(status, f"{what}: {code} {text.decode(errors='replace')}")


@contextlib.contextmanager
def connected(settings: Sendmail) -> Iterator[tuple[smtplib.SMTP, str]]:
    """A connection that is ready for MAIL, and the domain for bare names. Trouble with it raises Failure."""
    try:
        with contextlib.closing(_connect(settings)) as smtp:
            yield smtp, _greet(smtp, settings)
            with contextlib.suppress(OSError):
                smtp.quit()
    except smtplib.SMTPResponseException as error:
        reply = f"{error.smtp_code} {os.fsdecode(error.smtp_error)}"
        raise Failure(TRY_AGAIN, f"the relay at {settings.url} said {reply}") from None
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise Failure(TRY_AGAIN, f"cannot use the relay at {settings.url}: {why}") from None


class KeptConnection:
    """One connection for a run of messages, since a TLS handshake and a login cost more than a message."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._open: tuple[smtplib.SMTP, str] | None = None

    @contextlib.contextmanager
    def connected(self, settings: Sendmail) -> Iterator[tuple[smtplib.SMTP, str]]:
        """Like the function of that name, but the connection stays open unless there was trouble."""
        if not (self._open and _is_ready_again(self._open[0])):
            self.close()
            self._open = self._stack.enter_context(connected(settings))
        try:
            yield self._open
        except BaseException:
            self._open = None
            with self._stack:  # This closes the connection, and turns the error into a Failure.
                raise

    def close(self) -> None:
        self._open = None
        self._stack.close()


def _is_ready_again(smtp: smtplib.SMTP) -> bool:
    """The last message may have left a transaction open, and the relay may have hung up since."""
    with contextlib.suppress(OSError):
        if smtp.sock:
            smtp.sock.settimeout(_TIMEOUT_WITH_SPOOL)
        if smtp.rset()[0] == 250:
            return True
    smtp.close()
    return False


def _tls(settings: Sendmail) -> ssl.SSLContext:
    if settings.tls_level != "verified":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise Failure(os.EX_CONFIG, f"cannot use {settings.ca_file}: {error.strerror}") from None
    # From Python 3.13 the default is strict, and refuses a CA made with a plain `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Whatever is listed is trusted, root or not.
    return context


def _connect(settings: Sendmail) -> smtplib.SMTP:
    host, port = settings.url.endpoint
    name = socket.gethostname().encode("ascii", "replace").decode()  # smtplib's default would ask DNS.
    timeout = _TIMEOUT_WITH_SPOOL if settings.spool else _CONNECT_TIMEOUT
    if settings.url.implicit_tls:
        return smtplib.SMTP_SSL(host, port, name, timeout=timeout, context=_tls(settings))
    return smtplib.SMTP(host, port, name, timeout=timeout)


def _greet(smtp: smtplib.SMTP, settings: Sendmail) -> str:
    """Returns the domain that completes bare names."""
    smtp.ehlo_or_helo_if_needed()
    if not settings.url.implicit_tls and settings.tls_level != "off":
        if smtp.has_extn("starttls"):
            smtp.starttls(context=_tls(settings))
            smtp.ehlo_or_helo_if_needed()
        elif settings.tls_level == "verified":
            raise Failure(TRY_AGAIN, f"the relay at {settings.url} does not offer STARTTLS")
    assert smtp.sock
    smtp.sock.settimeout(_TIMEOUT_WITH_SPOOL if settings.spool else LONGEST_REPLY)
    smtp.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    smtp.command_encoding = "utf-8"
    if settings.password:  # Not `login`, which takes only ASCII, and tries a wrong password twice.
        login = os.fsencode(f"\0{settings.username}\0{settings.password.reveal()}")
        code, text = smtp.docmd("AUTH PLAIN", base64.b64encode(login).decode())
        if code != 235:
            raise refusal("the login was refused", code, text, os.EX_NOPERM)
    try:
        return settings.domain or parse_domain((smtp.ehlo_resp or b"").split()[0].decode())
    except (IndexError, ValueError):
        raise Failure(os.EX_PROTOCOL, f"{settings.url} does not say its name; is it the relay?") from None
