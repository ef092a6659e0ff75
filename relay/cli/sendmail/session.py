"""`sendmail -bs`: SMTP on standard input and output, as Symfony and Nextcloud use it.

Each transaction is passed to the relay on a connection of its own, so a worker may keep the command
running for days. The replies to MAIL, RCPT and the message are the relay's: a 250 means that it has the mail.
"""

import contextlib
import os
import smtplib
import socket
from collections.abc import Iterator
from typing import BinaryIO, Final

from relay.cli.sendmail.connection import connected, refusal
from relay.cli.sendmail.handover import attempts
from relay.cli.sendmail.message import completed_recipient
from relay.cli.sendmail.options import TRY_AGAIN, Failure
from relay.config.sendmail import Sendmail
from relay.core.address import BadAddress, envelope_address, split_path
from relay.core.replies.reply import clean_text

_LONGEST_READ: Final = 65_536
_EXTENSIONS: Final = "PIPELINING\n8BITMIME\nSMTPUTF8\nENHANCEDSTATUSCODES\nDSN"


class Session:
    def __init__(self, commands: BinaryIO, replies: BinaryIO, settings: Sendmail) -> None:
        self._input, self._output, self._settings = commands, replies, settings
        self._name = socket.gethostname()
        self._connection = contextlib.ExitStack()
        self._smtp: smtplib.SMTP | None = None  # Only during a transaction.
        self._domain = ""
        self.failures: list[Failure] = []  # For the exit code, since a script may not read the replies.

    def run(self) -> None:
        self._reply(220, f"{self._name} ESMTP")
        while line := self._input.readline(_LONGEST_READ):
            verb, _, argument = line.decode(errors="replace").strip().partition(" ")
            if verb.upper() == "QUIT":
                self._reply(221, "2.0.0 Bye")
                break
            try:
                self._reply(*self._answer(verb.upper(), argument, bare_lf=not line.endswith(b"\r\n")))
            except Failure as failure:
                self.failures.append(failure)
                code, status = (451, "4.4.1") if failure.status == TRY_AGAIN else (554, "5.3.0")
                self._reply(code, f"{status} {clean_text(str(failure), 400)}")
        if self._in_transaction and not self.failures:
            self.failures.append(Failure(os.EX_DATAERR, "the input ended before the message was given"))
        self._end_transaction()

    def _reply(self, code: int, text: str) -> None:
        *first, last = text.split("\n")
        lines = "".join(f"{code}-{line}\r\n" for line in first) + f"{code} {last}\r\n"
        with contextlib.suppress(BrokenPipeError):  # The mail of a script that does not listen still counts.
            self._output.write(lines.encode(errors="replace"))
            self._output.flush()

    def _answer(self, verb: str, argument: str, *, bare_lf: bool) -> tuple[int, str]:
        if verb in ("EHLO", "HELO", "RSET"):
            self._end_transaction()
            return 250, {"EHLO": f"{self._name}\n{_EXTENSIONS}", "HELO": self._name}.get(verb, "2.0.0 OK")
        if verb == "NOOP":
            return 250, "2.0.0 OK"
        if verb not in ("MAIL", "RCPT", "DATA"):
            return 502, "5.5.1 Command not recognized"
        if not argument.isprintable():
            code, text = 501, b"5.5.2 The command has a control character"
        elif verb == "MAIL" or self._in_transaction:
            code, text = self._transact(verb, argument, bare_lf=bare_lf)
        else:
            code, text = 503, b"5.5.1 MAIL comes first"
        if code >= 400:
            status = os.EX_NOUSER if verb == "RCPT" else os.EX_DATAERR
            self.failures.append(refusal(f"{verb} {argument}".strip(), code, text, status))
        return code, text.decode(errors="replace")

    @property
    def _in_transaction(self) -> bool:
        return self._smtp is not None

    def _transact(self, verb: str, argument: str, *, bare_lf: bool = False) -> tuple[int, bytes]:
        return self._pass_on(verb, argument, bare_lf=bare_lf) if self._smtp else self._begin(argument)

    def _begin(self, argument: str) -> tuple[int, bytes]:
        """Open a transaction, waiting for the relay as long as the settings allow."""
        trouble = None
        for _ in attempts(self._settings.wait):
            try:
                self._smtp, self._domain = self._connection.enter_context(connected(self._settings))
                trouble, (code, text) = None, self._pass_on("MAIL", argument)
            except Failure as failure:
                if failure.status != TRY_AGAIN:
                    raise
                trouble = failure
                continue
            if code != 250:
                self._disconnect()
            if code // 100 != 4:
                break
        if trouble:
            raise trouble
        return code, text

    def _pass_on(self, verb: str, argument: str, *, bare_lf: bool = False) -> tuple[int, bytes]:
        smtp = self._smtp
        assert smtp
        try:
            code, text = smtp.docmd(verb, self._qualified(argument, smtp.has_extn("dsn")))
            if code == 354:
                self._reply(code, text.decode(errors="replace"))
                self._copy_message(smtp, bare_lf=bare_lf)
                code, text = smtp.getreply()
                self._end_transaction()
        except (OSError, Failure):
            self._smtp = None
            with self._connection:  # This closes the connection, and turns the error into a Failure.
                raise
        return code, text

    def _qualified(self, argument: str, has_dsn: bool) -> str:
        """With a domain for a bare name. What cannot be read is left for the relay to refuse."""
        keyword, _, path = argument.partition(":")
        try:
            address, parameters = split_path(path)
            if keyword.upper() == "TO":
                return completed_recipient(address, parameters.split(), self._domain, has_dsn)
            return f"{keyword}:<{envelope_address(address, self._domain)}> {parameters}".rstrip()
        except BadAddress:
            return argument

    def _message(self, *, bare_lf: bool) -> Iterator[bytes]:
        """In blocks, with its final dot. Read them all, or the rest of its text would be taken for commands.

        A dot between bare LFs ends the message only if the DATA command itself ended in one.
        """
        pending, tail = bytearray(), b"\r\n"
        while tail != b"\r\n.\r\n":
            if not (line := self._input.readline(_LONGEST_READ)):
                raise Failure(os.EX_DATAERR, "the input ended before the final dot")
            if bare_lf and line.endswith(b"\n") and not (tail + line).endswith(b"\r\n"):
                line = line[:-1] + b"\r\n"
            pending += line
            tail = (tail + line)[-5:]
            if len(pending) >= _LONGEST_READ or tail == b"\r\n.\r\n":
                yield bytes(pending)
                pending.clear()

    def _copy_message(self, smtp: smtplib.SMTP, *, bare_lf: bool) -> None:
        lost = None
        for block in self._message(bare_lf=bare_lf):
            try:
                smtp.send(block)
            except OSError as error:
                lost = lost or error
        if lost:
            raise lost

    def _disconnect(self) -> None:
        self._smtp = None
        self._connection.close()

    def _end_transaction(self) -> None:
        self._disconnect()
