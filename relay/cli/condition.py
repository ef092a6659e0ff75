"""`relay status` and `relay drain`."""

import time
from typing import Final

import click

from relay.admin.operations import catalog
from relay.admin.operations.requests import Drain, Nothing
from relay.admin.operations.results import Draining, Recent, Status
from relay.admin.operations.times import roughly
from relay.cli import output
from relay.cli.destinations import print_destinations
from relay.cli.link import Link
from relay.cli.options import DURATION
from relay.cli.output import counted
from relay.cli.sources import print_sources
from relay.core.units import parse_duration

_GROUNDS: Final = {
    "user_rate": "over its rate",
    "untrusted": "neither logged in nor in trusted_networks",
}


@click.command()
def status() -> None:
    """Show depth, age, rates, and the destinations in trouble."""
    found = Link().call(catalog.STATUS, Nothing())
    if output.wants_json():
        output.print_json(found)
        return
    oldest = f"; the oldest has waited {output.ago(found.oldest, found.now)}" if found.oldest else ""
    depth = f"{found.queued:,} queued, {found.held:,} held{oldest}"
    ports = [f"SMTP {one}" for one in found.smtp] + ([f"HTTP {found.http}"] if found.http else [])
    connections = f"{found.inbound_connections:,} in, {found.outbound_connections:,} out"
    output.fields({
        "Relay": _presence(found),
        "Listening": ", ".join(ports),
        "Queue": depth if found.queued or found.held else "empty",
        f"Last {roughly(found.recent.seconds)}": _rates(found.recent),
        "Connections": connections if found.running else "",
        "Destinations": f"{found.troubled:,} in trouble" if found.troubled else "none in trouble",
    })  # fmt: skip
    if found.problems:
        output.say()
        output.say(f"New mail is refused: {'; '.join(found.problems)}.", bold=True)
    if found.only_to is not None:
        output.say()
        output.say(
            f"delivery.only_to is on: mail is sent only to {', '.join(found.only_to) or 'nobody'}.", bold=True
        )
    for fault in found.key_faults:
        output.say()
        output.say(f"Some mail cannot be signed, and waits: {fault}.", bold=True)
    if found.held_senders:
        output.say()
        output.table(
            ("Held back", "Queued", "Why"), [(one.name, one.queued, one.why) for one in found.held_senders]
        )
    if found.turned_away:
        output.say()
        clients = [
            (one.who, _GROUNDS[one.reason], one.refusals, f"{output.ago(one.last, found.now)} ago")
            for one in found.turned_away
        ]
        output.table(("Turned away", "Why", "Refusals", "Last"), clients)
    if found.destinations:
        output.say()
        print_destinations(found.destinations, found.now)
    if found.troubled > len(found.destinations):
        output.note("See the rest with `relay destinations list --troubled`.")
    if found.sources:
        output.say()
        print_sources(found.sources, found.now)
    if found.webhooks:
        output.say()
        rows = [
            (
                hook.url,
                hook.events_behind,
                roughly(hook.seconds_behind) if hook.events_behind else "",
                hook.error,
            )
            for hook in found.webhooks
        ]
        output.table(("Webhook", "Events behind", "Oldest", "Last error"), rows)


def _presence(found: Status) -> str:
    if not found.started:
        return f"{found.hostname}, not running"
    mode = " in development mode" if found.dev else ""
    return f"{found.hostname}, running{mode} for {output.ago(found.started, found.now)}"


def _rates(recent: Recent) -> str:
    if not (recent.accepted or recent.delivered or recent.deferred or recent.failed):
        return "no mail"
    a_minute = recent.delivered * 60 / max(recent.seconds, 1)
    pace = f" ({a_minute:,.0f} a minute)" if a_minute >= 1 else ""
    return (
        f"{recent.accepted:,} accepted, {recent.delivered:,} delivered{pace},"
        f" {recent.deferred:,} deferred, {recent.failed:,} failed"
    )


@click.command()
@click.option("--timeout", type=DURATION, help="Give up after so long, with exit code 1. Default: never.")
@click.option("--undo", is_flag=True, help="Take new mail again.")
@click.option("--due", is_flag=True, help="For a stop hook: wait only for mail that this relay can send now.")
def drain(timeout: str | None, undo: bool, due: bool) -> None:
    """Refuse new mail with 4xx, and wait until the queue is empty.

    The relay goes on refusing until `relay drain --undo` or its next start.
    """
    link = Link(needs_relay=True)
    if undo:
        output.report(link.call(catalog.UNDRAIN, Nothing()), "The relay takes new mail again.")
        return
    ends = time.monotonic() + (parse_duration(timeout) if timeout else float("inf"))
    left = link.call(catalog.DRAIN, Drain(due=due))
    if _must_wait(left):
        output.note(f"New mail is refused. Waiting for {_left(left)}.")
    try:
        while _must_wait(left) and (seconds := ends - time.monotonic()) > 0:
            output.progress(f"{_left(left)} left")
            left = link.call(catalog.DRAIN, Drain(wait=f"{min(seconds, 1):.3f}s", due=due))
    except KeyboardInterrupt:
        pass
    output.progress("")
    still = "New mail is refused until `relay drain --undo` or the next start."
    if not _must_wait(left):
        rest = f"Left in the queue: {_left(left)}." if left.queued or left.held else "The queue is empty."
        output.report(left, f"{rest} {still}")
        return
    output.report(
        left, f"Still waiting: {_left(left)}. See why with `relay queue list --group-by reply`. {still}"
    )
    raise click.exceptions.Exit(1)


def _must_wait(left: Draining) -> bool:
    return left.sending if isinstance(left.sending, bool) else bool(left.queued or left.held)


def _left(left: Draining) -> str:
    held = f" ({left.held:,} held, to release or cancel)" if left.held else ""
    return counted(left.queued + left.held, "recipient") + held
