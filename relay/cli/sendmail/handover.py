"""Getting a new message off sendmail's hands: to the relay if it can be, and otherwise into the spool."""

from collections.abc import Iterator
from time import monotonic, sleep
from typing import Final

from relay.cli.sendmail.client import Progress, Submission
from relay.cli.sendmail.options import TRY_AGAIN, Failure, say
from relay.cli.sendmail.spool import Spool

_FIRST_PAUSE: Final = 0.25
_LONGEST_PAUSE: Final = 15.0


def attempts(wait: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until `wait` has passed."""
    deadline, pause = monotonic() + wait, _FIRST_PAUSE
    yield
    while (left := deadline - monotonic()) > 0:
        sleep(min(pause, left))
        pause = min(pause * 2, _LONGEST_PAUSE)
        yield


def keep_trying(submission: Submission, wait: float) -> None:
    for _ in attempts(wait):
        submission.attempt()
        if not any(failure.status == TRY_AGAIN for failure in submission.deferred):
            break


def spool_the_rest(submission: Submission, spool: Spool, *, refused_too: bool = False) -> str:
    """Gives the name in the spool. If writing fails there is none, and `deferred` gains the reason."""
    wanted = {Progress.WAITING, Progress.OFFERED, *[Progress.REFUSED] * refused_too}
    rest = {recipient: progress for recipient, progress in submission.progress.items() if progress in wanted}
    if not rest:
        return ""
    try:
        name = spool.keep(
            submission.letter, rest, "; ".join(map(str, submission.deferred or submission.refused))
        )
    except OSError as error:
        submission.deferred.append(Failure(TRY_AGAIN, f"cannot write to {spool.folder}: {error.strerror}"))
        return ""
    if spool.is_unsafe:
        say(f"other users can remove mail from {spool.folder}; give it the mode 1777")
    for failure in submission.deferred:
        if failure.status != TRY_AGAIN:  # Time alone will not mend it.
            say(f"spooled, since {failure}")
    submission.deferred = []
    return name
