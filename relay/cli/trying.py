"""`relay send` and `relay sink`."""

import time
from pathlib import Path

import click
import msgspec

from relay.admin.operations import catalog
from relay.admin.operations.requests import ListEvents, Nothing, ShowMessage, Submission
from relay.admin.operations.results import Row
from relay.cli import output
from relay.cli.link import Link
from relay.cli.options import DURATION, ENDPOINT
from relay.cli.story import print_fates
from relay.core.model import State
from relay.core.units import parse_duration, parse_endpoint


@click.command()
@click.argument("to", nargs=-1, required=True, metavar="RECIPIENT...")
@click.option("--from", "sender", metavar="ADDRESS", help="Default: postmaster at the relay's hostname.")
@click.option("--subject", default="Test message from relay")
@click.option("--text", default="If you can read this, the relay works.\n", help="The body.")
@click.option("--class", "mail_class", help="Default: the class that a rule gives, else default.")
@click.option("--wait", type=DURATION, default="30s", show_default=True, help="For the first attempt to end.")
def send(
    to: tuple[str, ...], sender: str | None, subject: str, text: str, mail_class: str | None, wait: str
) -> None:
    """Send a test message through the relay, and report its fate.

    The exit code is 0 only if it was delivered to every recipient.
    """
    link = Link(needs_relay=True)
    sender = sender or f"postmaster@{link.call(catalog.STATUS, Nothing()).hostname}"
    cursor = link.call(catalog.EVENTS, ListEvents(last=0, limit=1)).cursor
    sent = link.call(
        catalog.SUBMIT, Submission(sender=sender, to=to, subject=subject, text=text, mail_class=mail_class)
    )
    if not output.wants_json():
        output.say(f"Queued as {sent.queue_id}.")
        for refusal in sent.refused:
            output.say(f"Refused {refusal.recipient}: {refusal.reply}")
    ends = time.monotonic() + parse_duration(wait)
    while True:
        rows = link.call(catalog.SHOW, ShowMessage(queue_id=sent.queue_id)).recipients
        if all(map(_has_news, rows)) or (left := ends - time.monotonic()) <= 0:
            break
        request = ListEvents(after=cursor, queue_id=sent.queue_id, wait=f"{min(left, 1):.3f}s")
        cursor = link.call(catalog.EVENTS, request).cursor
    if output.wants_json():
        output.print_json(
            *rows, *({"state": "refused", **msgspec.structs.asdict(one)} for one in sent.refused)
        )
    else:
        print_fates(rows)
        if not all(row.finished for row in rows):
            output.note(f"The relay keeps trying. Follow it with `relay queue show {sent.queue_id}`.")
    if sent.refused or any(row.state is not State.DELIVERED for row in rows):
        raise click.exceptions.Exit(1)


def _has_news(row: Row) -> bool:
    return bool(
        row.finished or row.attempts or row.waits_for in ("paused", "user", "domain", "key") or row.cause
    )


@click.command()
@click.option(
    "--listen", type=ENDPOINT, default="127.0.0.1:2526", show_default=True, help="Port 0 takes a free one."
)
@click.option(
    "--store",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Keep each message there as an .eml file, and print only a line.",
)
@click.option(
    "--script", type=click.Path(dir_okay=False, path_type=Path), help="A TOML file of replies to give."
)
@click.option("--raw", is_flag=True, help="Print each message as it came, not its headline and text.")
@click.option("--quiet", "-q", is_flag=True, help="Print no messages.")
def sink(listen: str, store: Path | None, script: Path | None, raw: bool, quiet: bool) -> None:
    """Run a receiving server that prints or stores what it gets.

    It misbehaves for the recipients greylist@, full@, unknown@, ratelimit@, blocked@, slow@ and drop@,
    at any domain.
    """
    from relay.cli.sink_server import Printer, serve
    from relay.sink.script_file import load_script

    try:
        loaded = load_script(script) if script else None
    except ValueError as error:
        raise click.UsageError(output.printable(str(error))) from None
    if store:
        store.mkdir(0o700, parents=True, exist_ok=True)
    style = (
        "none" if quiet else "json" if output.wants_json() else "raw" if raw else "line" if store else "text"
    )
    serve(parse_endpoint(listen), loaded, Printer(style, store))
