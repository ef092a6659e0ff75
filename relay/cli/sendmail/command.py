"""sendmail(1), for cron, PHP and the like. It runs once for each message, so it imports little."""

import os
import sys
from pathlib import Path
from typing import Final, NoReturn

from relay.cli.sendmail.client import Submission
from relay.cli.sendmail.handover import keep_trying, spool_the_rest
from relay.cli.sendmail.message import Letter, content_from, envelope_from, read_input
from relay.cli.sendmail.options import TRY_AGAIN, USAGE, Failure, Options, read_options, say
from relay.cli.sendmail.queue import QueueRun, list_spool
from relay.cli.sendmail.session import Session
from relay.cli.sendmail.spool import Spool
from relay.cli.sendmail.spooling_session import SpoolingSession
from relay.config.environment import variables_for
from relay.config.errors import SettingsError
from relay.config.sendmail import find_spool, load_sendmail, relay_file
from relay.config.values import MissingSecret
from relay.core.replies.reply import clean_text

_LINKS: Final = {"mailq": ["-bp"], "newaliases": ["-bi"]}


def script() -> NoReturn:
    """`relay-sendmail`, and links to it."""
    argv = _LINKS.get(os.path.basename(sys.argv[0]), []) + sys.argv[1:]
    config = os.environ.get("RELAY_CONFIG")
    sys.exit(main(argv, Path(config) if config else None))


def main(argv: list[str], config: Path | None) -> int:
    """Returns a code from sysexits.h."""
    try:
        options = read_options(argv)
        if options.help:
            print(USAGE)
            return os.EX_OK
        modes = {
            "-bm": _send,
            "-bs": _speak_smtp,
            "-bp": _list_queue,
            "-bi": _check_aliases,
            "-q": _run_queue,
        }
        return modes[options.mode](options, config)
    except Failure as failure:
        return _report([failure])
    except (SettingsError, MissingSecret) as error:
        return _report([Failure(os.EX_CONFIG, str(error))])
    except OSError as error:
        return _report([Failure(os.EX_IOERR, f"cannot use {error.filename or 'a stream'}: {error.strerror}")])
    except KeyboardInterrupt:
        return _report([Failure(TRY_AGAIN, "interrupted")])


def _list_queue(_: Options, config: Path | None) -> int:
    if spool := find_spool(config):
        list_spool(Spool(spool))
    config = relay_file(config)
    # Otherwise the relay is on another machine, or its queue is not for this user to see.
    has_queue = os.access(config, os.R_OK) if config else variables_for("data_dir", os.environ)
    if has_queue or not spool:
        print("\nThe relay's queue:\n" if spool else "", end="", flush=True)
        relay = [sys.executable, "-P", "-c", "from relay.cli import main; main()"]
        os.execv(sys.executable, [*relay, *(["--config", str(config)] if config else []), "queue", "list"])
    return os.EX_OK


def _run_queue(options: Options, config: Path | None) -> int:
    settings = load_sendmail(config)
    if not settings.spool:
        raise Failure(
            os.EX_CONFIG, "there is no spool to send; `relay queue retry` acts on the relay's queue"
        )
    run = QueueRun(settings, Spool(settings.spool), verbose=options.verbose)
    if options.spooled is None:
        run.send_all()
    else:
        run.send_again(options.spooled)
    return os.EX_OK


def _check_aliases(_: Options, config: Path | None) -> int:
    from relay.config.aliases import watched_aliases  # These two are slow to import.
    from relay.config.load import load_only

    settings = load_only(["hostname", "aliases", "aliases_file"], relay_file(config))
    if not settings.aliases_file:
        print("There is nothing to check: no relay on this machine has an aliases_file.")
        return os.EX_OK
    for warning in watched_aliases(settings).current().warnings():
        say(f"warning: {warning}")
    print(f"{settings.aliases_file} is valid, and a running relay uses it from now on.")
    return os.EX_OK


def _speak_smtp(_: Options, config: Path | None) -> int:
    settings = load_sendmail(config)
    session = (SpoolingSession if settings.spool else Session)(sys.stdin.buffer, sys.stdout.buffer, settings)
    session.run()
    return _report(session.failures)


def _send(options: Options, config: Path | None) -> int:
    if not (options.recipients or options.from_headers):
        raise Failure(os.EX_USAGE, "no recipients: name some, or use -t")
    settings = load_sendmail(config)
    # All of it before connecting: cron keeps the pipe open for as long as its job runs.
    try:
        content = content_from(read_input(sys.stdin.buffer, dot_ends=options.dot_ends) if sys.stdin else b"")
    except OSError as error:
        raise Failure(os.EX_IOERR, f"cannot read the message: {error.strerror}") from None
    letter = Letter(content, envelope_from(options, content.head), os.getuid())
    letter.sender("localhost")  # A bad sender is refused now, even if the relay is away.
    if settings.spool or settings.wait:
        letter.make_repeatable()
    submission = Submission(letter, settings)
    keep_trying(submission, settings.wait)
    spooled = spool_the_rest(submission, Spool(settings.spool)) if settings.spool else ""
    status = _report(submission.deferred + submission.refused)
    if status == TRY_AGAIN and submission.queue_ids:  # Trying again would give the others a second copy.
        status = os.EX_NOUSER
    taken = [("queued", one) for one in submission.queue_ids] + [("spooled", spooled)] * bool(spooled)
    for how, name in taken:
        if status:
            say(f"{how} for the other recipients as {name}")
        elif options.verbose:
            print(f"{how.title()} as {clean_text(name, 100)}")
    return status


def _report(failures: list[Failure]) -> int:
    for failure in failures:
        say(str(failure))
    return failures[0].status if failures else os.EX_OK
