"""From an address to a connection that is ready for MAIL: greeting, EHLO, TLS and AUTH."""

import asyncio
import errno
import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Final

import msgspec
from aiosmtplib import SMTPException, SMTPResponse, SMTPResponseException
from aiosmtplib.auth import auth_login_encode, auth_plain_encode, auth_xoauth2_encode
from aiosmtplib.esmtp import parse_esmtp_extensions

from relay.caching import Recent
from relay.config.settings import Route, Timeouts
from relay.config.values import MissingSecret
from relay.core.model import Cause, Outcome, Scope, Stage
from relay.core.replies.causes import Classifier
from relay.core.replies.reply import clean_text
from relay.core.verdict import Circumstances, refusal, trouble
from relay.delivery.oauth import Tokens, TokenTrouble
from relay.delivery.pipelining import EarlyEnvelopes
from relay.delivery.protocol import ClientProtocol, cleaned
from relay.delivery.target import Target, loop_to_ourselves
from relay.delivery.tls.contexts import TlsContexts
from relay.delivery.tls.dane import Dane
from relay.delivery.tls.sessions import ResumingContext
from relay.delivery.transaction import Connection, Peer

_BASE64: Final = re.compile(r"[A-Za-z0-9+/=]{8,}")
_LONGEST_COMMAND: Final = 512  # With its line ending, RFC 5321 §4.5.3.1.4.
_NOT_UNDERSTOOD: Final = (500, 501, 502, 504, 555)  # These judge the command and not the password.
_OUR_OWN_ERRORS: Final = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)


class Unusable(Exception):
    """This address will not do."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Reconnect(Exception):
    """Start again on a new connection, without the step that the server could not take."""


class HandshakeTools(msgspec.Struct, frozen=True):
    timeouts: Timeouts
    classifier: Classifier
    contexts: TlsContexts
    tokens: Tokens
    our_names: set[str]
    now: Callable[[], float]
    early_envelopes: Recent[tuple[str, int], EarlyEnvelopes]  # By address and port.


class Handshake:
    def __init__(
        self,
        tools: HandshakeTools,
        target: Target,
        host: str,
        port: int,
        dane: Dane | None,
        source: str,
        name: str,
    ) -> None:
        self._tools, self._timeouts = tools, tools.timeouts
        self._target, self._host, self._port, self._dane = target, host, port, dane
        self._source, self._our_name = source, name
        # RFC 8461 §2: where both apply, DANE decides. TLSA records that are all unusable still demand TLS.
        self._verifies = target.tls == "verified" and not (dane and dane.records)
        self._needs_tls = target.tls in ("required", "verified") or dane is not None
        route = target.route
        self._is_implicit = bool(
            route and (port == 465 if route.implicit_tls is None else route.implicit_tls)
        )
        self.stage = Stage.CONNECT
        self._tries_tls = self._tries_ehlo = self._tries_plain = True
        self._may_blame_session = True

    async def open(self, address: str) -> Connection:
        """Raises Unusable."""
        self._tries_tls = self._target.tls != "off"
        self._tries_ehlo = self._tries_plain = self._may_blame_session = True
        while True:
            with suppress(_Reconnect):
                return await self._open(address)

    async def _open(self, address: str) -> Connection:
        protocol, self.stage = ClientProtocol(self._tools.now), Stage.CONNECT
        try:
            return await self._converse(protocol, address)
        except BaseException as error:
            why = protocol.broken
            # A banner may show that this is no SMTP server. Later text is not quoted: it may echo the login.
            if why and protocol.uncoded and self.stage is Stage.CONNECT:
                why += (
                    f", after a line without a code: {clean_text(protocol.uncoded.decode(errors='replace'))}"
                )
            if isinstance(error, Unusable) and self.stage is not Stage.TLS:
                protocol.send(b"QUIT\r\n")  # RFC 5321 §4.1.1.10
            protocol.abort()
            is_before_login = self.stage is not Stage.AUTH
            if (
                self._is_implicit
                and is_before_login
                and isinstance(error, ssl.SSLError | ConnectionResetError)
            ):
                self._blame_session()
            if isinstance(error, SMTPException | OSError):
                raise self._failure(error, why, address) from None
            if isinstance(error, MissingSecret | TokenTrouble | ValueError):
                raise self._unusable(
                    Cause.LOCAL, "4.3.5", f"The relay's settings need attention: {error}"
                ) from None
            raise

    async def _converse(self, protocol: ClientProtocol, address: str) -> Connection:
        route, timeouts = self._target.route, self._timeouts
        secured = self._is_implicit
        async with asyncio.timeout(timeouts.connect):
            await asyncio.get_running_loop().create_connection(
                lambda: protocol,
                address,
                self._port,
                local_addr=(self._source, 0) if self._source else None,
                ssl=self._context() if secured else None,
                server_hostname=self._host if secured else None,
            )
        greeting = self._expect(2, await protocol.read_response(timeouts.greeting))
        if not route and greeting.message.partition(" ")[0].lower() in self._tools.our_names:
            raise Unusable(loop_to_ourselves(self._target.domain))
        extensions, mechanisms = await self._hello(protocol)
        is_proved = None
        if self._tries_tls and not secured and "starttls" in extensions:
            try:
                is_proved = await self._start_tls(protocol)
                extensions, mechanisms = await self._hello(protocol)  # TLS 1.3 may fail as late as this.
            except (SMTPException, OSError) as error:
                if not isinstance(error, SMTPResponseException):
                    self._blame_session()
                if self._needs_tls:
                    raise self._policy_not_met(_tls_failure(error)) from None
                self._tries_tls = False  # On a new connection, since some servers close after refusing.
                raise _Reconnect from None
        elif self._needs_tls and not secured:
            raise self._policy_not_met("does not offer STARTTLS")
        if (
            not self._dane
            and protocol.transport
            and (secure := protocol.transport.get_extra_info("ssl_object"))
        ):
            self._context().keep(self._host, secure, self._tools.now(), is_route=bool(route))
        if route and route.username:
            await self._log_in(protocol, route, mechanisms)
        place, known = (address, self._port), self._tools.early_envelopes
        early_envelopes = known.put(place, known.get(place) or EarlyEnvelopes())
        peer = Peer(self._host, place, self._source, extensions, early_envelopes)
        connection = Connection(protocol, peer, self._target, timeouts, self._tools.classifier)
        connection.is_proved_for = is_proved
        return connection

    async def _hello(self, protocol: ClientProtocol) -> tuple[dict[str, str], list[str]]:
        self.stage, name = Stage.EHLO, self._our_name.encode()
        refused_ehlo = False
        if self._tries_ehlo:
            response = await self._ask(protocol, b"EHLO", name)
            refused_ehlo = response.code // 100 == 5
            if not refused_ehlo:  # After a 4xx, HELO would quietly give up TLS and the rest.
                return _extensions_in(self._expect(2, response).message.partition("\n")[2])
        try:
            self._expect(2, await self._ask(protocol, b"HELO", name))
        except SMTPException:
            if not refused_ehlo:
                raise
            self._tries_ehlo = False  # RFC 1869 §4.7: some servers close after refusing EHLO.
            raise _Reconnect from None
        return {}, []

    async def _start_tls(self, protocol: ClientProtocol) -> Callable[[str, str], bool] | None:
        """Under DANE, gives a test of whether the host is proved for a domain and its canonical name."""
        self.stage, dane = Stage.TLS, self._dane
        name = dane.server_name if dane and not self._verifies else self._host
        protocol.insist_on_quiet()
        await protocol.start_tls(self._context(), name, self._timeouts.connect)
        protocol.forget_plain_text()
        if dane is None:
            return None
        if protocol.transport is None:
            raise ConnectionResetError("the connection was lost")
        session = protocol.transport.get_extra_info("ssl_object")
        if why := dane.check(session, self._target.domain, self._target.canonical):
            raise self._policy_not_met(f"failed its DANE check: {why}")
        return cache(lambda domain, canonical: not dane.check(session, domain, canonical))

    async def _log_in(self, protocol: ClientProtocol, route: Route, mechanisms: list[str]) -> None:
        self.stage = Stage.AUTH
        user = route.username or ""
        if route.oauth2 and "xoauth2" in mechanisms:
            secret = await self._tools.tokens.token(route.oauth2)
            # A further 334 carries the error, and is answered with an empty line.
            response = await self._exchange(
                protocol, [*_auth_command(b"XOAUTH2", auth_xoauth2_encode(user, secret)), b""]
            )
            if response.code != 235:
                self._tools.tokens.forget(route.oauth2)
        elif route.password and ("plain" in mechanisms or "login" in mechanisms):
            response = await self._send_password(
                protocol, user, secret := route.password.reveal(), mechanisms
            )
        else:
            wanted = "XOAUTH2" if route.oauth2 else "PLAIN or LOGIN"
            raise self._unusable(Cause.ACCOUNT, "4.7.0", f"{self._host} does not offer AUTH {wanted}")
        if response.code != 235:
            self._expect(0, SMTPResponse(response.code, _hidden(response.message, user, secret)))

    async def _send_password(
        self, protocol: ClientProtocol, user: str, password: str, mechanisms: list[str]
    ) -> SMTPResponse:
        """By PLAIN, or by LOGIN where PLAIN is not offered or not understood."""
        offers_login = "login" in mechanisms
        if tries_plain := "plain" in mechanisms and (self._tries_plain or not offers_login):
            encoded = auth_plain_encode(user, password)
            # Some servers ignore the initial response and ask for it with a 334.
            steps = [_auth_command(b"PLAIN", encoded)[0], encoded]
            response = await self._exchange(protocol, steps)
            if response.code not in _NOT_UNDERSTOOD or not offers_login:
                return response
        try:
            return await self._exchange(protocol, [b"AUTH LOGIN", *auth_login_encode(user, password)])
        except SMTPException:
            if not tries_plain:
                raise
            self._tries_plain = False  # The server may have closed after refusing PLAIN.
            raise _Reconnect from None

    async def _exchange(self, protocol: ClientProtocol, steps: list[bytes]) -> SMTPResponse:
        """Send the steps for as long as the server asks for more."""
        for step in steps:
            response = await self._ask(protocol, step)
            if response.code != 334:
                break
        return response

    async def _ask(self, protocol: ClientProtocol, *words: bytes) -> SMTPResponse:
        protocol.insist_on_quiet()
        return await protocol.execute_command(*words, timeout=self._timeouts.command)

    def _context(self) -> ResumingContext:
        route = self._target.route
        identity = (route.certificate, route.key) if route else (None, None)
        return self._tools.contexts.client(self._verifies, *identity, for_dane=self._dane is not None)

    def _blame_session(self) -> None:
        """A host that cannot resume a session must not get its mail late, or in clear, for that."""
        if self._may_blame_session and self._context().has_had_session_for(self._host):
            self._may_blame_session = False
            self._context().shun(self._host, self._tools.now())
            raise _Reconnect from None

    def _expect(self, first_digit: int, response: SMTPResponse) -> SMTPResponse:
        if response.code // 100 == first_digit:
            return response
        reply = cleaned((response.code, response.message.encode()))
        reading = self._tools.classifier.read(reply, stage=self.stage, from_route=bool(self._target.route))
        raise Unusable(refusal(self.stage, reply, reading, Circumstances(), self._host, self._source))

    def _failure(self, error: Exception, why: str, address: str) -> Unusable:
        if isinstance(error, ssl.SSLError):
            return self._policy_not_met(_tls_failure(error))
        place = self._host if address == self._host else f"{self._host} [{address}]"
        if why:
            return self._unusable(Cause.NETWORK, "4.4.2", f"{place} {why}")
        number = error.errno if isinstance(error, OSError) else None
        reason = os.strerror(number) if number and number > 0 else str(error) or "timed out"
        cause = (
            Cause.LOCAL
            if number in _OUR_OWN_ERRORS and (self._source or number != errno.EADDRNOTAVAIL)
            else Cause.NETWORK
        )
        return self._unusable(cause, "4.4.1", f"Cannot connect to {place} on port {self._port}: {reason}")

    def _policy_not_met(self, words: str) -> Unusable:
        # Other domains on these hosts may ask for less.
        scope = (
            Scope.HOSTS
            if self._target.route and self._target.tls == self._target.route.tls_level
            else Scope.DOMAIN
        )
        return self._unusable(Cause.TLS, "4.7.5", f"TLS is required, but {self._host} {words}", scope)

    def _unusable(self, cause: Cause, status: str, words: str, scope: Scope = Scope.HOSTS) -> Unusable:
        return Unusable(
            trouble(self.stage, cause, status, words, scope=scope, host=self._host, source=self._source)
        )


@lru_cache(maxsize=64)
def _extensions_in(lines: str) -> tuple[dict[str, str], list[str]]:
    """From an EHLO reply without its first line, which is all that differs between most hosts."""
    return parse_esmtp_extensions("\n" + lines)


def _auth_command(mechanism: bytes, initial_response: bytes) -> list[bytes]:
    """RFC 4954 §4: a response that would make the command too long waits for the server's 334."""
    command = b"AUTH " + mechanism
    whole = command + b" " + initial_response
    return [whole] if len(whole) + 2 <= _LONGEST_COMMAND else [command, initial_response]


def _hidden(text: str, user: str, secret: str) -> str:
    """Some servers quote the command that held the secret, or the start of it."""
    forms = (
        auth_xoauth2_encode(user, secret),
        auth_plain_encode(user, secret),
        auth_login_encode(user, secret)[1],
    )
    encodings = b" ".join(forms).decode()
    for revealing in (*encodings.split(), secret):
        text = text.replace(revealing, "(hidden)")
    return _BASE64.sub(lambda found: "(hidden)" if found[0] in encodings else found[0], text)


def _tls_failure(error: BaseException) -> str:
    if isinstance(error, SMTPResponseException):
        return f"refused STARTTLS: {error.code} {error.message}"
    error = error.__cause__ or error
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that cannot be trusted: {error.verify_message}"
    return f"failed the handshake: {str(error) or 'the connection was lost, or timed out'}"
