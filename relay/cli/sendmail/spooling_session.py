"""`sendmail -bs` where there is a spool."""

import os

from relay.cli.sendmail.client import Submission
from relay.cli.sendmail.connection import refusal
from relay.cli.sendmail.handover import spool_the_rest
from relay.cli.sendmail.message import LARGEST, Envelope, Letter, as_words
from relay.cli.sendmail.options import Failure
from relay.cli.sendmail.session import Session
from relay.cli.sendmail.spool import Spool
from relay.core.address import BadAddress, envelope_address
from relay.core.mime.incoming import WireReader, split_head
from relay.core.model import Content
from relay.core.parameters import mail_argument, rcpt_argument
from relay.core.refused import Refused


class SpoolingSession(Session):
    """The relay is asked about MAIL and each RCPT while it answers, and only its refusals for good count.

    The whole message is then handed over like any other, so that the spool can take over at any point.
    """

    _envelope: Envelope | None = None
    _trouble: Failure | None = None  # Why the relay is no longer asked in this transaction.

    @property
    def _in_transaction(self) -> bool:
        return self._envelope is not None

    def _end_transaction(self) -> None:
        self._envelope = self._trouble = None
        self._disconnect()

    def _transact(self, verb: str, argument: str, *, bare_lf: bool = False) -> tuple[int, bytes]:
        try:
            if self._envelope is None:
                sender, given = mail_argument(argument)
                self._check(verb, argument, sender)
                self._envelope = Envelope(sender, "", as_words(given), {})
            elif verb == "RCPT":
                recipient, given = rcpt_argument(argument)
                self._check(verb, argument, recipient)
                self._envelope.recipients[recipient] = as_words(given)
            elif verb == "DATA" and self._envelope.recipients:
                return self._take_message(self._envelope, bare_lf)
            else:
                raise Refused(503, "5.5.1", "RCPT comes next")
        except Refused as refused:
            return refused.code, f"{refused.status} {refused.text}".encode()
        return 250, b"2.1.0 OK"

    def _check(self, verb: str, argument: str, address: str) -> None:
        """Raises Refused."""
        if verb == "MAIL":
            self._trouble = None
        try:
            if address or verb == "RCPT":
                envelope_address(address, "localhost")
            code, text = (250, b"") if self._trouble else super()._transact(verb, argument)
        except BadAddress as error:
            raise Refused(501, "5.1.3" if verb == "RCPT" else "5.1.7", f"Bad address: {error}") from None
        except Failure as failure:
            self._trouble = failure
            return
        if code // 100 == 5:
            status, _, words = text.decode(errors="replace").partition(" ")
            raise Refused(code, status, words)
        if not (self._smtp or self._trouble):
            self._trouble = refusal("the message was refused", code, text, os.EX_DATAERR)

    def _take_message(self, envelope: Envelope, bare_lf: bool) -> tuple[int, bytes]:
        trouble, spool = self._trouble, self._settings.spool
        assert spool
        self._end_transaction()
        self._reply(354, "Send the message, and end it with <CRLF>.<CRLF>")
        wire = bytearray()
        for block in self._message(bare_lf=bare_lf):
            wire += block if len(wire) <= LARGEST else b""
        if len(wire) > LARGEST:
            raise Refused(552, "5.3.4", f"The message is larger than {LARGEST} bytes")
        head, body = split_head(WireReader(stuffed=True).feed(bytes(wire)), whole=True) or (b"", b"")
        letter = Letter(Content(head, body), envelope, os.getuid())
        letter.make_repeatable()
        submission = Submission(letter, self._settings)
        if trouble:
            submission.deferred.append(trouble)
        else:
            submission.attempt()
        if not (submission.queue_ids or submission.waiting):
            raise submission.refused[0]
        # Each recipient has had its 250, so one that is refused after all can only be kept for the admin.
        spooled = spool_the_rest(submission, Spool(spool), refused_too=True)
        if submission.deferred:
            raise submission.deferred[-1]
        taken = f"Spooled as {spooled}" if spooled else f"Queued as {submission.queue_ids[0]}"
        return 250, f"2.0.0 {taken}".encode()
