"""One message over an open connection, with an outcome for each recipient."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final, NamedTuple, Protocol

from relay.config.settings import Timeouts
from relay.core.address import domain_of
from relay.core.model import Cause, Content, Outcome, Recipient, Scope, Stage, Verdict
from relay.core.replies.causes import Classifier
from relay.core.verdict import Circumstances, refusal, trouble
from relay.delivery.envelope import Mail, envelope
from relay.delivery.outgoing import Capabilities
from relay.delivery.pipelining import EARLY_PATIENCE, PROMPT, TRIAL_PATIENCE, EarlyEnvelopes
from relay.delivery.protocol import TIMED_OUT, ClientProtocol, RawReply, cleaned, code_of
from relay.delivery.target import Target

_FAREWELL: Final = 2.0
# Of an envelope that is sent early. Behind a longer one, we could not tell whether the dot has left.
_MOST_EARLY_BYTES: Final = 8192


class Client(Protocol):
    """What a transaction asks of its session."""

    def cleared(self) -> Awaitable[bool]:
        """Awaited before the body goes. If it gives False, the transaction is dropped."""

    def take_next_mail(self) -> bool:
        """Reserve for this connection a message that is waiting for one, if there is any."""

    def next_mail(self) -> Awaitable[Mail | None]:
        """That message, if its envelope can be sent early."""

    def drop_next_mail(self) -> None:
        """This message is slow or refused, so the next should find another connection."""


class Peer(NamedTuple):
    host: str
    place: tuple[str, int]  # Its address and port.
    source: str
    extensions: dict[str, str]
    early_envelopes: EarlyEnvelopes


class Connection:
    """Greeted, secured and logged in."""

    def __init__(
        self, protocol: ClientProtocol, peer: Peer, target: Target, timeouts: Timeouts, classifier: Classifier
    ) -> None:
        self.protocol = protocol
        self.host, self.place, self.source, extensions, self._early = peer
        self.has_alternatives = False  # The target has other hosts or addresses.
        self._author = ""  # Of the message being sent.
        self.target = target
        self.tls = protocol.tls_version  # Such as "TLSv1.3", or empty in clear.
        self.transactions = 0
        self.offers = Capabilities("8bitmime" in extensions, "smtputf8" in extensions)
        self._extensions = extensions
        limit = extensions.get("size", "").strip()
        self._largest = int(limit) if limit.isascii() and limit.isdigit() and len(limit) < 19 else 0
        self._pipelines = "pipelining" in extensions
        self._takes_dsn = "dsn" in extensions
        self._timeouts = timeouts
        self._classifier = classifier
        self._needs_reset = False
        self._sent_early: tuple[Mail, int] | None = None  # With the number of its commands.
        # Under DANE the certificate may name one domain, and not others with the same hosts.
        self.is_proved_for: Callable[[str, str], bool] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether it is open, and between transactions."""
        return self.protocol.is_quiet and not self._sent_early

    @property
    def has_early_envelope(self) -> bool:
        """If so, the host will take no other message on this connection."""
        return self._sent_early is not None

    def serves(self, target: Target, source: str) -> bool:
        """Whether it is still open, and meets this target's policy."""
        if not self.is_idle or self.source != source:
            return False
        return target is self.target or (
            target.connection_key == self.target.connection_key
            and (self.is_proved_for is None or self.is_proved_for(target.domain, target.canonical))
        )

    def cannot_take(self, size: int, international: bool) -> Outcome | None:
        if international and not self.offers.utf8:
            cause, status, words = Cause.CONTENT, "5.6.7", "does not take addresses with non-ASCII characters"
        elif 0 < self._largest < size:
            cause, status = Cause.TOO_LARGE, "5.3.4"
            words = f"takes messages of up to {self._largest} bytes, and this one has {size}"
        else:
            return None
        return self._trouble(Stage.EHLO, cause, status, words, Verdict.FAIL)

    async def send(self, mail: Mail, client: Client) -> list[Outcome]:
        protocol, timeouts, sender, rows = self.protocol, self._timeouts, mail.sender, mail.rows
        self._author = mail.author
        reused = self.transactions > 0
        self.transactions += 1
        if self._sent_early:
            (early, expected), self._sent_early, protocol.owed = self._sent_early, None, 0
            replies = await protocol.receive(expected, EARLY_PATIENCE) if early.rows == rows else None
            if replies is None or not self._took_early(replies, expected):
                protocol.abort()
                return [self._lost(Stage.MAIL, again=True)] * len(rows)
        else:
            expected = len(commands := envelope(mail, self._extensions))
            if self._needs_reset:
                protocol.send(b"RSET\r\n")
                if [code for code, _ in await protocol.receive(1, timeouts.command)] != [250]:
                    protocol.abort("refused RSET")
            protocol.insist_on_quiet()
            if self._pipelines:
                protocol.send("".join(commands).encode())
                replies = await protocol.receive(expected, timeouts.command, timeouts.data_start)
            else:
                replies = await self._in_lockstep(commands)
        self._needs_reset = True

        go_ahead = len(replies) == expected and replies[-1][0] == 354
        if go_ahead and max(replies[:-1])[0] < 300:
            return [await self._send_body(mail, client, looks_ahead=self._pipelines)] * len(rows)

        # A server may add a 421 at any time, and may refuse a message straight after its 354.
        surplus = any(code == 354 or not (go_ahead or code == 421) for code, _ in self.protocol.replies)
        if surplus or any(code == 354 for code, _ in replies[: expected - 1]):
            self.protocol.abort("answered out of turn")  # So no refusal can be matched with its recipient.
            return [self._lost(Stage.RCPT, again=False)] * len(rows)

        refused = self._refusals(replies, rows, sender, reused)
        if go_ahead and None in refused:
            rest = await self._send_body(mail, client, looks_ahead=False)
        elif len(replies) == expected and not go_ahead:
            rest = self._refusal(Stage.DATA, replies[-1], sender, reused=reused)
        else:
            rest = self._lost(Stage.RCPT if replies else Stage.MAIL, again=reused)
            if go_ahead and replies[0][0] // 100 != 2:  # It may still hold an earlier message's recipients.
                self.protocol.abort()
            elif go_ahead:  # RFC 2920 §3.1: it waits for a body although it took no recipient.
                self.protocol.send(b".\r\n")
                await self.protocol.receive(1, self._timeouts.command)
        if any(
            outcome and outcome.scope is Scope.CONNECTION
            for outcome in (*refused, rest if None in refused else None)
        ):
            self.protocol.abort()
        return [outcome or rest for outcome in refused]

    async def close(self) -> None:
        try:
            if self.is_idle:
                self.protocol.send(b"QUIT\r\n")
                await self.protocol.receive(1, _FAREWELL)
        finally:
            self.protocol.abort()

    def leave(self) -> None:
        """Like `close`, without waiting for the answer."""
        if self.is_idle:
            self.protocol.send(b"QUIT\r\n")
        self.protocol.abort()

    async def _in_lockstep(self, commands: Sequence[str]) -> list[RawReply]:
        replies: list[RawReply] = []
        for command in commands:
            is_data = command is commands[-1]
            if replies and (replies[0][0] // 100 != 2 or replies[-1][0] == 421):
                break
            if is_data and all(code // 100 != 2 for code, _ in replies[1:]):
                break
            self.protocol.insist_on_quiet()
            self.protocol.send(command.encode())
            replies += await self.protocol.receive(
                1, self._timeouts.data_start if is_data else self._timeouts.command
            )
        return replies

    def _refusals(
        self, replies: Sequence[RawReply], rows: Sequence[Recipient], sender: str, reused: bool
    ) -> list[Outcome | None]:
        """For each recipient, the first refusal that it met at MAIL or RCPT."""
        count = len(rows)
        if replies and replies[0][0] // 100 != 2:  # The 503s that follow mean nothing.
            return [self._refusal(Stage.MAIL, replies[0], sender, reused=reused)] * count
        refused: list[Outcome | None] = [None] * count
        some_taken = False
        for index, reply in enumerate(replies[1 : count + 1]):
            if reply[0] // 100 == 2:
                some_taken = True
                continue
            refused[index] = outcome = self._refusal(
                Stage.RCPT, reply, sender, reused=reused, some_taken=some_taken, recipient=rows[index].address
            )
            if reply[0] == 421:  # RFC 5321 §3.8: the server is closing, which ends it for the others too.
                return [other or outcome for other in refused]
        return refused

    async def _send_body(self, mail: Mail, client: Client, *, looks_ahead: bool) -> Outcome:
        protocol, content = self.protocol, mail.outgoing.content
        if not await client.cleared():
            protocol.abort()
            return self._lost(Stage.DATA, again=True)
        pieces = [content.head.replace(b"\n.", b"\n.."), b"\r\n", content.body]
        if content.path and protocol.is_quiet:
            protocol.send(*pieces)
            await self._stream(content)
            pieces = []
        looks_ahead = looks_ahead and self._early.may_send(protocol.heard_at) and client.take_next_mail()
        following = await client.next_mail() if looks_ahead else None
        # Both of those take time, and the dot is for good.
        if (content.path or following) and protocol.is_quiet and not await client.cleared():
            protocol.abort()
            return self._lost(Stage.DATA, again=True)
        if not protocol.is_quiet:  # Whatever it said before the dot, it was not an acceptance.
            early = protocol.replies[0] if protocol.replies and protocol.replies[0][0] >= 400 else None
            protocol.abort("answered out of turn")
            if early:
                return self._refusal(Stage.END, early, mail.sender)
            return self._lost(Stage.DATA, again=False)
        protocol.uncoded = b""
        protocol.send(*pieces, b".\r\n", self._early_envelope(following) if following else b"")
        reply = await self._reply_to_dot(client, holds_next_mail=looks_ahead)
        return self._outcome_of_dot(reply, mail.sender)

    async def _reply_to_dot(self, client: Client, *, holds_next_mail: bool) -> RawReply | None:
        protocol = self.protocol
        timeout, began = float(self._timeouts.data_end), protocol.loop_time()
        if self._sent_early and not self._early.are_proved:
            timeout = min(timeout, TRIAL_PATIENCE)
        if holds_next_mail and not await protocol.answers_within(waited := min(EARLY_PATIENCE, timeout)):
            self._early.is_prompt, timeout = False, timeout - waited
            client.drop_next_mail()
        if protocol.is_full:
            await protocol.drain(self._timeouts.data_block)
        replies = await protocol.receive(1, timeout)
        self._early.is_prompt = protocol.loop_time() - began < PROMPT
        if self._sent_early and replies and replies[0][0] < 300:
            commands = self._sent_early[1]
            if protocol.uncoded or not self._early.are_proved:
                await protocol.answers_within(EARLY_PATIENCE, commands)
            if self._is_one_reply_short(commands):
                protocol.abort("did not answer the final dot")
                return None
        return replies[0] if replies else None

    def _is_one_reply_short(self, commands: int) -> bool:
        """If so, the dot got no reply that we could read, and the 250 that came answers the early MAIL."""
        rest = self.protocol.replies
        if self.protocol.uncoded and len(rest) == commands - 1:
            return True
        return 354 in map(code_of, rest[: commands - 1])

    def _outcome_of_dot(self, raw: RawReply | None, sender: str) -> Outcome:
        if raw and raw[0] // 100 == 2:
            self._needs_reset, reply = False, cleaned(raw)
            return Outcome(
                Verdict.DELIVERED, Stage.END, reply.status, str(reply), self.host, self.source,
                answered=True, dsn_passed_on=self._takes_dsn,
            )  # fmt: skip
        if self._sent_early and (raw is None or self._early.may_have_caused(raw)):
            self._early.failed(self.protocol.heard_at, lost_dot=raw is None)
            if raw and raw[0] >= 400:
                self.protocol.abort()
                return self._lost(Stage.DATA, again=True)
        return self._refusal(Stage.END, raw, sender) if raw else self._lost(Stage.END, again=False)

    def _early_envelope(self, mail: Mail) -> bytes:
        """The commands to send behind a final dot, or nothing if they must wait for its reply."""
        now, commands = self.protocol.heard_at, envelope(mail, self._extensions)
        flight = "".join(commands).encode()
        if len(flight) > _MOST_EARLY_BYTES or not self._early.may_send(now):
            return b""
        self._early.sent(now)
        self._sent_early, self.protocol.owed = (mail, len(commands)), len(commands)
        return flight

    def _took_early(self, replies: Sequence[RawReply], expected: int) -> bool:
        """Whether the replies to an early envelope can be believed. If not, it is sent again as usual."""
        if not replies and self.protocol.broken != TIMED_OUT:  # Many hosts hang up after so many messages.
            return False
        return self._early.judge(replies, expected, self.protocol.heard_at)

    async def _stream(self, content: Content) -> None:
        """Raises OSError, before any final dot, if the file does not hold the whole body."""
        left = content.body_size
        with open(content.path, "rb", buffering=0) as file:
            while left and self.protocol.is_quiet:
                if not (sent := await self.protocol.send_from(file, left)):
                    raise OSError(f"the body file {content.path} is cut short")
                left -= sent
                await self.protocol.drain(self._timeouts.data_block)

    def _refusal(
        self,
        stage: Stage,
        raw: RawReply,
        sender: str,
        *,
        reused: bool = False,
        some_taken: bool = False,
        recipient: str = "",
    ) -> Outcome:
        reply, route = cleaned(raw), self.target.route
        if reply.code == 421 or reply.code < 400:
            self.protocol.abort("closed the connection" if reply.code == 421 else "answered out of turn")
        reading = self._classifier.read(
            reply,
            stage=stage,
            from_route=bool(route),
            sender_domain=domain_of(sender),
            author_domain=self._author,
            recipient=recipient,
        )
        given = Circumstances(reused, some_taken, bool(route and route.doubts_refusals))
        return refusal(stage, reply, reading, given, self.host, self.source)

    def _lost(self, stage: Stage, *, again: bool) -> Outcome:
        when = " after the message was sent, so it may arrive twice" if stage is Stage.END else ""
        verdict = Verdict.AGAIN if again else Verdict.RETRY
        return self._trouble(stage, Cause.NETWORK, "4.4.2", f"{self.protocol.broken}{when}", verdict)

    def _trouble(self, stage: Stage, cause: Cause, status: str, words: str, verdict: Verdict) -> Outcome:
        return trouble(
            stage, cause, status, f"{self.host} {words}", verdict=verdict, host=self.host, source=self.source
        )
