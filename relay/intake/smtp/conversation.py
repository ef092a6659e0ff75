"""The SMTP commands that a client may give."""

import asyncio
import binascii
import re
import ssl
from typing import Final, Protocol

from relay.config.settings import Listener as ListenerSettings
from relay.core.parameters import mail_argument, rcpt_argument
from relay.core.refused import Refused
from relay.intake.admission import Admission
from relay.intake.draft import Draft, too_large
from relay.intake.envelope import Client, Envelope
from relay.intake.logins import Login, Logins
from relay.intake.smtp.channel import Channel
from relay.log import log

_CHUNK: Final = 1 << 20
_MOST_DISCARDED: Final = 100_000_000
_MOST_LOGIN_FAILURES: Final = 5
_MOST_REFUSALS: Final = 20  # In a row, for a client that is not trusted.
_NOT_IN_A_NAME: Final = re.compile(r"[^\w.:\[\]-]", re.ASCII)
_BDAT: Final = re.compile(r"([0-9]{1,18})( +LAST)?", re.IGNORECASE)
_EXTENSIONS: Final = ("PIPELINING", "8BITMIME", "SMTPUTF8", "ENHANCEDSTATUSCODES", "CHUNKING", "DSN")


class Listener(Protocol):
    """The listener that a client came through."""

    settings: ListenerSettings

    def tls_context(self) -> ssl.SSLContext | None: ...
    def disconnected(self, conversation: "Conversation") -> None: ...


class Conversation(Channel):
    def __init__(self, admission: Admission, logins: Logins, listener: Listener, address: str) -> None:
        settings = admission.settings()
        super().__init__(settings.hostname, settings.limits.idle, asyncio.get_running_loop())
        self._admission, self._logins, self._listener = admission, logins, listener
        self.address = address
        self.secured = listener.settings.tls == "implicit"
        self._name = ""
        self._extended = False
        self._login: Login | None = None
        self._envelope: Envelope | None = None
        self._draft: Draft | None = None
        self._data_deadline = 0.0
        self._refusals = 0
        self._login_failures = 0
        self._stopping = False

    def stop(self) -> None:
        """Say goodbye now or, if a message is on its way in, once it is answered."""
        self._stopping = True
        if self._draft is None:
            self.hang_up(f"421 4.3.2 {self.hostname} is shutting down; try again shortly")

    def closed(self) -> None:
        self._reset()
        self._listener.disconnected(self)

    def refused(self, refusal: Refused) -> str:
        self._refusals += 1
        if self._login_failures >= _MOST_LOGIN_FAILURES or (
            self._refusals >= _MOST_REFUSALS and not self._is_trusted()
        ):
            self.hang_up(str(refusal), "421 4.7.0 Too many errors")
        return str(refusal).encode("ascii", "backslashreplace").decode()[:500]

    def _reset(self) -> None:
        if self._draft:
            self._draft.discard()
            if self._stopping:
                self.loop.call_soon(self.stop)
        self._envelope = self._draft = None

    def _is_trusted(self) -> bool:
        # A reload may have removed the network since. Admission checks that a login still holds.
        return self._login is not None or self.address in self._listener.settings.trusted_networks

    def _may_log_in(self) -> bool:
        listener = self._listener.settings
        return self._logins.offered and (
            self.secured or (listener.auth_without_tls and self.address in listener.trusted_networks)
        )

    # Greetings.

    def _greeted(self, name: str | None, *, extended: bool) -> None:
        if not name:
            raise Refused(501, "5.5.4", "Say who you are: EHLO name")
        self._reset()
        self.has_spoken = True
        self._name, self._extended = _NOT_IN_A_NAME.sub("_", name[:255]), extended

    async def smtp_HELO(self, hostname: str) -> None:
        self._greeted(hostname, extended=False)
        await self.reply(f"250 {self.hostname}")

    async def smtp_EHLO(self, hostname: str) -> None:
        self._greeted(hostname, extended=True)
        lines = [self.hostname, *_EXTENSIONS]
        if self._listener.settings.tls == "starttls" and not self.secured:
            lines.append("STARTTLS")
        if self._may_log_in():
            lines.append("AUTH PLAIN LOGIN")
        size = self._admission.settings().limits.message_size
        await self.reply("250-" + "\r\n250-".join(lines) + f"\r\n250 SIZE {size:d}")

    async def smtp_STARTTLS(self, arg: str) -> None:
        context = self._listener.tls_context()
        if self.secured or context is None:
            raise Refused(
                503,
                "5.5.1",
                "TLS is already in use" if self.secured else "TLS is not set up on this listener",
            )
        if arg:
            raise Refused(501, "5.5.4", "Syntax: STARTTLS")
        self._reset()
        self._name, self._login = "", None  # RFC 3207 §4.2
        await self.start_tls(context, "220 2.0.0 Ready to start TLS")

    async def smtp_AUTH(self, arg: str) -> None:
        if not self._logins.offered:
            raise Refused(502, "5.5.1", "This relay has no users, so send without a login")
        if not self._may_log_in():
            raise Refused(538, "5.7.11", "A login needs TLS")
        if not self.has_spoken or self._login is not None or self._envelope:
            raise Refused(503, "5.5.1", "AUTH comes once, after EHLO and outside a transaction")
        mechanism, _, first = (arg or "").partition(" ")
        if mechanism.upper() == "PLAIN":  # RFC 4616
            fields = (await self._answer_to("", first)).split(b"\0")
            if len(fields) != 3 or fields[0] not in (b"", fields[1]):
                raise Refused(501, "5.5.2", "The PLAIN response is not valid")
            name, password = fields[1:]
        elif mechanism.upper() == "LOGIN":
            name, password = await self._answer_to("Username:", first), await self._answer_to("Password:", "")
        else:
            raise Refused(504, "5.5.4", "Use AUTH PLAIN or AUTH LOGIN")
        self._login_failures += 1
        self._login = await self._logins.check(self.address, name[:256].decode(errors="replace"), password)
        self._login_failures = 0
        await self.reply("235 2.7.0 Logged in")

    async def _answer_to(self, challenge: str, given: str) -> bytes:
        if not given:
            self.flush(f"334 {binascii.b2a_base64(challenge.encode(), newline=False).decode()}")
            given = await self.read_line()
        if given == "*":
            raise Refused(501, "5.7.0", "The login was cancelled")
        try:
            return b"" if given == "=" else binascii.a2b_base64(given.strip(), strict_mode=True)
        except ValueError:
            raise Refused(501, "5.5.2", "The response is not base64") from None

    # A transaction.

    async def smtp_MAIL(self, arg: str | None) -> None:
        # Devices and old libraries skip the greeting, most often the second one, after STARTTLS.
        if not (self._name or self._is_trusted()):
            raise Refused(503, "5.5.1", "Say EHLO first")
        self.has_spoken = True
        if self._envelope:
            raise Refused(503, "5.5.1", "A transaction is already open")
        sender, parameters = mail_argument(arg)
        listener, login = self._listener.settings, self._login
        protocol = "SMTP"
        if self._extended:  # RFC 3848, RFC 6531 §4.3
            protocol = (
                ("UTF8SMTP" if "SMTPUTF8" in parameters else "ESMTP")
                + "S" * self.secured
                + "A" * (login is not None)
            )
        client = Client(
            self.address,
            self._is_trusted(),
            login.user if login else "",
            self._name,
            protocol,
            listener.mail_class,
            listener.on_bad_recipient == "accept",
            login.token if login else b"",
        )
        envelope = self._envelope = self._admission.begin(client, sender, int(parameters.get("SIZE", 0)))
        envelope.envid, envelope.ret = parameters.get("ENVID", ""), parameters.get("RET", "").upper()
        await self.reply("250 2.1.0 OK")

    async def smtp_RCPT(self, arg: str | None) -> None:
        if self._envelope is None or self._draft:
            raise Refused(503, "5.5.1", "RCPT comes after MAIL and before the message")
        try:
            address, parameters = rcpt_argument(arg)
        except Refused as refusal:
            self._admission.recipients.tell_of(self._envelope, (arg or "").partition(":")[2], refusal)
            raise
        await self._admission.recipients.add(
            self._envelope, address, parameters.get("NOTIFY", "").upper(), parameters.get("ORCPT", "")
        )
        await self.reply("250 2.1.5 OK")

    async def smtp_DATA(self, arg: str) -> None:
        if arg or self._draft:
            raise Refused(
                503 if self._draft else 501, "5.5.1", "DATA takes no argument, and does not mix with BDAT"
            )
        draft = self._open_draft(stuffed=True)
        self.flush("354 Send the message, and end it with <CRLF>.<CRLF>")
        while (rest := draft.reader.rest) is None:
            draft.add(await self.read_some(_CHUNK, self._data_deadline))
            if draft.is_full:
                await self._spill(draft)
            self._give_up_past(draft.size)
        if rest:
            self.unread(rest)
        await self._accept(draft)

    async def smtp_BDAT(self, arg: str | None) -> None:
        found = _BDAT.fullmatch(arg or "")
        if not found:  # There is no telling where its bytes end.
            self.hang_up("521 5.5.4 Syntax: BDAT size [LAST]")
            return
        self.flush()
        self._give_up_past(size := int(found[1]))
        try:
            draft = self._draft or self._open_draft(stuffed=False)
        except Refused:  # RFC 3030 §2: the chunk is read even if it is refused.
            await self._read_chunk(size, None)
            raise
        await self._read_chunk(size, draft)
        if found[2] or draft.is_refused:
            await self._accept(draft)
        else:
            await self.reply(f"250 2.0.0 {size} bytes taken")

    async def _read_chunk(self, left: int, draft: Draft | None) -> None:
        while left:
            piece = await self.read_some(min(left, _CHUNK), self._data_deadline)
            left -= len(piece)
            if draft:
                draft.add(piece)
            del piece  # Otherwise it would stay in memory, outside the budget, while we wait.
            if draft and draft.is_full:
                await self._spill(draft)

    async def _spill(self, draft: Draft) -> None:
        self.pause_reading()
        await draft.spill()

    def _give_up_past(self, size: int) -> None:
        """Clients hear a refusal only once they have sent it all, so we read on, but not for ever."""
        limits = self._admission.settings().limits
        if size > limits.message_size + _MOST_DISCARDED:
            self.hang_up(str(too_large(limits)))
            raise ConnectionAbortedError

    def _open_draft(self, *, stuffed: bool) -> Draft:
        self._data_deadline = self.loop.time() + self._admission.settings().limits.data_time
        if self._envelope is None or not self._envelope.addressees:
            raise Refused(503, "5.5.1", "No recipient has been accepted")
        self._draft = self._admission.draft(stuffed=stuffed)
        return self._draft

    async def _accept(self, draft: Draft) -> None:
        envelope = self._envelope
        assert envelope
        self.suspend_timeout()
        try:
            accepted = await self._admission.accept(envelope, await draft.finish())
            answer, self._refusals = f"250 2.0.0 Queued as {accepted.queue_id}", 0
        except Refused as refusal:
            log.info(
                "not_accepted",
                sender=envelope.sender,
                client=self.address,
                user=envelope.client.user or None,
                reply=str(refusal),
            )
            answer = self.refused(refusal)
        finally:
            self._reset()
            self.restart_timeout()
        await self.reply(answer)
        if self._stopping:
            self.stop()

    async def smtp_RSET(self, arg: str) -> None:
        self._reset()
        await self.reply("250 2.0.0 OK")

    # The rest.

    async def smtp_NOOP(self, arg: str) -> None:
        await self.reply("250 2.0.0 OK")

    async def smtp_EXPN(self, arg: str) -> None:
        await self.reply("502 5.5.1 EXPN is not offered")

    async def smtp_VRFY(self, arg: str) -> None:
        await self.reply("252 2.0.0 Send some mail, and you will be told")

    async def smtp_HELP(self, arg: str) -> None:
        await self.reply("214 2.0.0 This is an SMTP relay; see RFC 5321")

    async def smtp_QUIT(self, arg: str) -> None:
        self.hang_up("221 2.0.0 Bye")

    async def smtp_POST(self, arg: str) -> None:
        """A web page can make a browser post SMTP commands to this port, from a trusted address."""
        log.warning(
            "intake.http_request", client=self.address, hint="this is the SMTP port; the API has its own"
        )
        self.hang_up("421 4.7.0 This is an SMTP port, not an HTTP one")

    smtp_GET = smtp_HEAD = smtp_PUT = smtp_PATCH = smtp_DELETE = smtp_OPTIONS = smtp_CONNECT = smtp_POST
