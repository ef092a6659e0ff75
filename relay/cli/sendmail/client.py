"""Handing one message to the relay, in as many transactions as its recipients need."""

import os
import smtplib
from collections.abc import Callable, Iterable
from enum import StrEnum

from relay.cli.sendmail.connection import LONGEST_REPLY, KeptConnection, connected, refusal
from relay.cli.sendmail.message import Letter, completed_recipient
from relay.cli.sendmail.options import TRY_AGAIN, Failure
from relay.config.sendmail import Sendmail
from relay.core.address import BadAddress, envelope_address
from relay.core.mime.wire import blocks


class Progress(StrEnum):
    """How far one recipient has come. The spool stores the letter."""

    WAITING = "w"
    # It was named in a transaction whose 250 has not come. The relay knows a repeat by its idempotency key
    # and by the recipients that it names, so the next transaction must name exactly these again.
    OFFERED = "o"
    QUEUED = "q"
    REFUSED = "r"


class Submission:
    """`attempt` may be called again for whoever is still `waiting`."""

    def __init__(
        self,
        letter: Letter,
        settings: Sendmail,
        progress: dict[str, Progress] | None = None,
        save: Callable[[], None] | None = None,
    ) -> None:
        """For a message from the spool, `save` is called whenever `progress` has changed."""
        self.letter, self._settings, self._save = letter, settings, save
        self.progress = progress or dict.fromkeys(letter.envelope.recipients, Progress.WAITING)
        self._refusals: dict[str, Failure] = {}
        self.deferred: list[Failure] = []  # In the last attempt.
        self.reached_relay = False  # In the last attempt, and its login was accepted.
        self.queue_ids: list[str] = []
        for recipient in self.waiting:
            try:
                envelope_address(recipient, "localhost")
            except BadAddress as error:
                text = f"{recipient}: 501 5.1.3 Bad recipient address: {error}"
                self._refusals[recipient] = Failure(os.EX_NOUSER, text)
                self.progress[recipient] = Progress.REFUSED

    @property
    def waiting(self) -> list[str]:
        return self._those(Progress.WAITING, Progress.OFFERED)

    @property
    def refused(self) -> list[Failure]:
        """For good."""
        return list(dict.fromkeys(self._refusals.values()))

    def attempt(self, kept: KeptConnection | None = None) -> None:
        self.deferred, self.reached_relay = [], False
        try:
            if self.waiting:
                with (kept.connected if kept else connected)(self._settings) as (smtp, domain):
                    self.reached_relay = True
                    while self._transact(smtp, domain):
                        pass
        except Failure as failure:
            # A refused login, like a relay that is down, says nothing about the message.
            if failure.status == TRY_AGAIN or not self.reached_relay:
                self.deferred.append(failure)
            else:
                self._refusals |= {one: failure for one in self.waiting if one not in self._refusals}
                self.progress |= dict.fromkeys(self.waiting, Progress.REFUSED)
                self.deferred = []

    def _those(self, *wanted: Progress) -> list[str]:
        return [recipient for recipient, progress in self.progress.items() if progress in wanted]

    def _mark(self, recipients: Iterable[str], progress: Progress) -> None:
        self.progress |= dict.fromkeys(recipients, progress)
        if self._save:
            self._save()

    def _transact(self, smtp: smtplib.SMTP, domain: str) -> bool:
        """Returns whether some recipients need another transaction."""
        repeated = self._those(Progress.OFFERED)
        recipients = repeated or self.waiting
        sender, head, body = self.letter.sender(domain), self.letter.head(domain), self.letter.body
        parameters = {
            f"SIZE={len(head) + len(body)}": True,
            "BODY=8BITMIME": not (head.isascii() and body.isascii()),
            "SMTPUTF8": not "".join([sender, *recipients]).isascii(),
        }
        words = [word for word, wanted in parameters.items() if wanted] + self.letter.envelope.parameters
        _expect(250, smtp.docmd("MAIL", " ".join([f"FROM:<{sender}>", *words])))
        taken, refused, too_many = self._offer(smtp, domain, recipients)
        if repeated and len(taken) + len(refused) < len(repeated):
            return False
        if taken:
            _expect(354, smtp.docmd("DATA"))
            self._mark(taken + refused, Progress.OFFERED)
            for piece in (head, *blocks(body), b".\r\n"):  # The timeout starts afresh for each.
                smtp.send(piece)
            if self._save and smtp.sock:  # No program is waiting for mail from the spool.
                smtp.sock.settimeout(LONGEST_REPLY)
            text = _expect(250, smtp.getreply())
            self.queue_ids.append(text.rpartition(b" ")[2].decode(errors="replace"))
        self.progress |= dict.fromkeys(refused, Progress.REFUSED)
        self._mark(taken, Progress.QUEUED)
        if repeated and self.waiting and not taken:
            smtp.rset()
        return too_many or bool(repeated and self.waiting)

    def _offer(
        self, smtp: smtplib.SMTP, domain: str, recipients: list[str]
    ) -> tuple[list[str], list[str], bool]:
        """Gives those that were taken, those that were refused for good, and whether there were too many."""
        taken: list[str] = []
        refused: list[str] = []
        self.deferred = []
        for recipient in recipients:
            words = self.letter.envelope.recipients[recipient]
            argument = completed_recipient(recipient, words, domain, smtp.has_extn("dsn"))
            code, text = smtp.docmd("RCPT", argument)
            if code in (250, 251):
                taken.append(recipient)
                self._refusals.pop(recipient, None)
            elif (failure := refusal(recipient, code, text, os.EX_NOUSER)).status != TRY_AGAIN:
                refused.append(recipient)
                self._refusals[recipient] = failure
            else:
                self.deferred.append(failure)
                if taken and text.startswith(b"4.5.3"):
                    return taken, refused, True
        return taken, refused, False


def _expect(wanted: int, reply: tuple[int, bytes]) -> bytes:
    if reply[0] != wanted:
        raise refusal("the message was refused", *reply, os.EX_DATAERR)
    return reply[1]
