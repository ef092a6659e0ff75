"""The arguments of sendmail(1), and its exit codes."""

import getopt
import os
import re
import sys
from contextlib import suppress
from typing import Final, NamedTuple

from relay.core.replies.reply import clean_text

USAGE: Final = """\
Usage: relay-sendmail [OPTION...] [--] [RECIPIENT...] < MESSAGE

Hand a message to the relay, as sendmail(1) does.

  -t          Also send to the To, Cc and Bcc fields
  -i, -oi     A line with only a dot does not end the message
  -f, -r A    The envelope sender; default: your login name
  -F NAME     The name for From, if the message has no From
  -N WHEN     Reports: never, or any of success,failure,delay
  -R WHAT     What a report returns: full or hdrs
  -V ID       An id for reports to quote
  -v          Print the queue id
  -bs         Speak SMTP on standard input and output
  -bp         List the spool and the queue, as mailq does
  -bi         Check the aliases file, as newaliases does
  -q          Send what is in the spool
  -qI ID      Send this message from the spool, even if it was given up

The relay is at RELAY_SENDMAIL_URL, or as /etc/relay/sendmail.toml says, or at 127.0.0.1:2525.
Exit codes are those of sysexits.h; 69 means that nothing was kept, and that it is worth trying again."""

# Not EX_TEMPFAIL: sendmail means by it that the message was queued, and PHP's mail() takes it for success.
TRY_AGAIN: Final = os.EX_UNAVAILABLE

_IGNORED: Final = "A:B:C:e:Gh:L:mnO:UX:"
_NOTIFY: Final = re.compile(r"NEVER|(SUCCESS|FAILURE|DELAY)(,(SUCCESS|FAILURE|DELAY)){0,2}")


class Failure(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status  # From sysexits.h.


def say(text: str) -> None:
    with suppress(OSError):  # A log that cannot be written must not stop the mail.
        print(f"sendmail: {clean_text(text, 1000)}", file=sys.stderr)


class Options(NamedTuple):
    recipients: list[str]
    sender: str | None
    full_name: str | None
    from_headers: bool
    dot_ends: bool
    notify: str
    ret: str
    envid: str
    verbose: bool
    mode: str  # The option that chose it, such as "-bp".
    spooled: str | None  # The id after -qI.
    help: bool


def read_options(argv: list[str]) -> Options:
    # The value of -q is optional, which getopt cannot express. No argument can have a NUL, so that stands in.
    argv = [f"{word}\0" if re.fullmatch("-v*q", word) else word for word in argv]
    try:
        pairs, recipients = getopt.gnu_getopt(argv, f"b:f:F:iIN:o:q:r:R:tvV:{_IGNORED}", ["help"])
    except getopt.GetoptError as error:
        raise Failure(os.EX_USAGE, f"{error}; see --help") from None
    given = {("-f" if name == "-r" else name): value.rstrip("\0") for name, value in pairs}
    recipients = [word.rstrip("\0") for word in recipients]
    mode, queue = f"-b{given.get('-b', 'i' if '-I' in given else 'm')}", given.get("-q")
    if mode not in ("-bm", "-bp", "-bs", "-bi"):
        raise Failure(
            os.EX_USAGE, f"{mode} is not supported; {'use `relay run`' if mode == '-bd' else 'see --help'}"
        )
    spooled = None
    if queue is not None and mode == "-bm":
        mode = "-q"
        if queue.startswith("I") and (queue[1:] or recipients):
            spooled = queue[1:] or recipients.pop()
        if recipients or not (spooled or queue in ("", "v", "f")):
            raise Failure(
                os.EX_USAGE, "-q takes no interval, filter or recipient, and -qI one id; see --help"
            )
    notify, ret, envid = given.get("-N", "").upper(), given.get("-R", "").upper(), given.get("-V", "")
    if notify and not _NOTIFY.fullmatch(notify):
        raise Failure(os.EX_USAGE, "-N takes never, or any of success,failure,delay")
    if ret not in ("", "FULL", "HDRS"):
        raise Failure(os.EX_USAGE, "-R takes full or hdrs")
    if not re.fullmatch("[ -~]{0,100}", envid):  # RFC 3461 §4.4
        raise Failure(os.EX_USAGE, "-V takes up to 100 printable ASCII characters")
    return Options(
        recipients=recipients,
        sender=given.get("-f"),
        full_name=given.get("-F"),
        from_headers="-t" in given,
        dot_ends="-i" not in given and ("-o", "i") not in pairs,
        notify=notify,
        ret=ret,
        envid=re.sub("[ +=]", lambda found: f"+{ord(found[0]):02X}", envid),  # xtext, RFC 3461 §4
        verbose="-v" in given or queue == "v",
        mode=mode,
        spooled=spooled,
        help="--help" in given,
    )
