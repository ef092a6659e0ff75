"""`sendmail -q`, which sends what is in the spool, and `mailq`, which lists it."""

import os
import pwd
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Final

from relay.cli.sendmail.client import Progress, Submission
from relay.cli.sendmail.connection import KeptConnection
from relay.cli.sendmail.message import account
from relay.cli.sendmail.options import TRY_AGAIN, Failure, say
from relay.cli.sendmail.spool import Damaged, Spool, Spooled
from relay.config.sendmail import Sendmail, password_source
from relay.core.replies.reply import clean_text
from relay.core.units import format_time

_LIFETIME_DAYS: Final = 5


class QueueRun:
    def __init__(self, settings: Sendmail, spool: Spool, *, verbose: bool) -> None:
        self._settings, self._spool, self._verbose = settings, spool, verbose
        self._relay_is_away = False
        self._connection = KeptConnection()

    def send_all(self) -> None:
        """Once the relay is found to be away, the rest are only checked for their age."""
        self._spool.remove_abandoned()
        with closing(self._connection):
            for name in self._spool.names():
                self._send(name, afresh=False)

    def send_again(self, name: str) -> None:
        """Even if it was given up."""
        if name not in self._spool.names():
            raise Failure(os.EX_NOINPUT, f"you have no message {name} in the spool; see mailq")
        with closing(self._connection):
            self._send(name, afresh=True)

    def _send(self, name: str, *, afresh: bool) -> None:
        try:
            with self._spool.opened(name, to_send=True) as message:
                if message:
                    self._advance(message, afresh)
        except Exception as error:  # Any user can put anything there, and it must stop nobody else's mail.
            say(f"{name}: passed over: {getattr(error, 'strerror', None) or error}")

    def _advance(self, message: Spooled, afresh: bool) -> None:
        progress = message.progress
        if afresh:
            progress |= {one: Progress.WAITING for one in progress if progress[one] is Progress.REFUSED}
            message.arrived = time.time()
        waiting = [one for one in progress if progress[one] in (Progress.WAITING, Progress.OFFERED)]
        if waiting and time.time() - message.arrived >= _LIFETIME_DAYS * 86400:
            progress |= dict.fromkeys(waiting, Progress.REFUSED)
            message.trouble = f"it waited for {_LIFETIME_DAYS} days; {message.trouble}"
            self._say_given_up(message, message.trouble)
        elif waiting and not self._may_log_in(message.owner):
            message.trouble = "its owner cannot read the password, so it is not sent under that login"
            say(f"{message.name}: still waits: {message.trouble}")
        elif waiting and not self._relay_is_away:
            self._submit(message)
        message.save()
        if set(progress.values()) == {Progress.QUEUED}:
            message.remove()

    def _submit(self, message: Spooled) -> None:
        def save() -> None:
            try:
                message.save()
            except OSError as error:
                raise Failure(TRY_AGAIN, f"cannot write to the spool: {error.strerror}") from None

        submission = Submission(message.letter(), self._settings, message.progress, save)
        submission.attempt(self._connection)
        self._relay_is_away = bool(submission.deferred) and not submission.reached_relay
        for queue_id in submission.queue_ids if self._verbose else ():
            print(f"{message.name}: queued as {clean_text(queue_id, 100)}")
        for failure in submission.refused:
            self._say_given_up(message, str(failure))
        for failure in submission.deferred[:1]:
            say(f"{message.name}: still waits: {failure}")
        # Why a recipient was given up matters for longer than why another waits.
        if submission.refused or Progress.REFUSED not in message.progress.values():
            message.trouble = "; ".join(map(str, submission.refused or submission.deferred))

    def _say_given_up(self, message: Spooled, why: str) -> None:
        say(f"{message.name}: given up, and kept in {self._spool.folder}: {why}")

    def _may_log_in(self, owner: int) -> bool:
        """Root must not lend its login to a user who could not have sent with it."""
        if not self._settings.password or owner == os.geteuid():
            return True
        source = password_source(self._settings)
        return source is not None and _may_read(owner, source)


def _may_read(uid: int, path: Path) -> bool:
    """Root asks as that user, since only the kernel knows of every folder's mode and access list."""
    groups = [65534]  # That of nobody, for a user with no account.
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        groups = [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
    with ExitStack() as undo:
        undo.callback(os.setgroups, os.getgroups())
        os.setgroups(groups)
        undo.callback(os.setegid, os.getegid())
        os.setegid(groups[0])
        undo.callback(os.seteuid, os.geteuid())
        os.seteuid(uid)
        try:
            path.open("rb").close()
        except OSError:
            return False
    return True


def list_spool(spool: Spool) -> None:
    names = spool.names()
    whose = "The spool has" if os.geteuid() == 0 else "You have"
    print(f"{whose} {len(names) or 'no'} message{'s' * (len(names) != 1)} in {spool.folder}.")
    for name in names:
        try:
            with spool.opened(name, to_send=False) as message:
                lines = _described(message) if message else []
        except (Damaged, OSError) as error:
            lines = [f"{name}  cannot be sent: {getattr(error, 'strerror', None) or error}"]
        for number, line in enumerate(lines):
            print(("    " if number else "\n") + clean_text(line, 1000))


def _described(message: Spooled) -> list[str]:
    login, sender = account(message.owner)[0], message.envelope.sender
    origin = login if sender is None else f"{login} as {sender or '<>'}"
    return [
        f"{message.name}  {format_time(message.arrived)}  {message.size} bytes from {origin}",
        *(
            f"{'given up' if progress is Progress.REFUSED else 'waiting'}: {recipient}"
            for recipient, progress in message.progress.items()
            if progress is not Progress.QUEUED
        ),
        *([f"({message.trouble})"] if message.trouble else []),
    ]
