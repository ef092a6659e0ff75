"""`relay sources`."""

from collections.abc import Sequence
from typing import Any

import click
from msgspec.structs import replace

from relay.admin.operations import catalog
from relay.admin.operations.requests import LimitSource, ListSources, PauseSource, ResumeSource
from relay.admin.operations.results import Restraint, Source, SourceAtSite
from relay.cli import output
from relay.cli.destinations import in_words, lasting, only_id, only_kind, terms, what_ended
from relay.cli.link import Link
from relay.cli.options import RATE
from relay.cli.output import counted


@click.group()
def sources() -> None:
    """See how our addresses are doing; pause, slow or resume one.

    A source is an IP address from [[sources]].
    """


@sources.command("list")
@click.argument("source", default="")
@click.option("--site", "search", default="", help="Only the sites with this text in their names.")
@click.option(
    "--limit",
    type=click.IntRange(0, 10_000),
    default=20,
    help="The most sites for each address. Default: 20.",
)
def list_sources(source: str, search: str, limit: int) -> None:
    """Each address, with its warm-up and its trouble at each site."""
    found = Link().call(catalog.SOURCES, ListSources(source=source, search=search, limit=limit))
    if output.wants_json() or not found.sources:
        output.report(found, "The settings have no [[sources]], so the system chooses the address.")
        return
    print_sources(found.sources, found.now)
    if rows := [_at_site(one, site, found.now) for one in found.sources for site in one.sites]:
        output.say()
        output.table(("Source", "Site", "Step", "Today", "Trouble"), rows)
    if more := sum(one.total_sites - len(one.sites) for one in found.sources):
        output.note(f"See {counted(more, 'more site')} with --limit or --site.")


def print_sources(found: Sequence[Source], now: str) -> None:
    def detail(one: Source) -> str:
        parts = _sentences(one.restraints, now)
        if one.state == "absent":
            parts.append("No running relay has this address.")
        if one.troubled_sites:
            parts.append(f"Trouble at {counted(one.troubled_sites, 'site')}.")
        if one.warm_up:
            parts.append(f"Starts at {one.warm_up[0]:,} recipients a day at each site.")
        return " ".join(parts)

    output.table(
        ("Source", "Hostname", "State", "Weight", "Routes", "Detail"),
        [
            (one.source, one.hostname, one.state, one.weight, ", ".join(one.routes), detail(one))
            for one in found
        ],
    )


def _at_site(source: Source, one: SourceAtSite, now: str) -> tuple[str, ...]:
    step = f"{one.step} of {len(source.warm_up)}" if one.step else "warm" if source.warm_up else ""
    today = f"{one.used:,} of {one.allowance:,}" if one.allowance else ""
    if today and one.day_ends:
        today += f", ends {output.ahead(one.day_ends, now)}"
    trouble = _sentences(one.restraints, now) or ([f"Objected: {one.objection}"] if one.objection else [])
    return source.source, one.site, step, today, " ".join(trouble)


def _sentences(restraints: Sequence[Restraint], now: str) -> list[str]:
    return [in_words(replace(one, source=""), now) for one in restraints]


@sources.command()
@click.argument("source")
@click.option("--class", "mail_class", help="Only this class.")
@lasting
def pause(source: str, mail_class: str | None, duration: str | None) -> None:
    """Send nothing from an address. Its mail goes from another, or waits."""
    request = PauseSource(source=source, mail_class=mail_class, duration=duration)
    done = Link(may_create=True).call(catalog.PAUSE_SOURCE, request)
    output.report(done, f"Paused {mail_class or 'all'} mail from {done.source} {terms(done)}")


@sources.command()
@click.argument("source")
@click.option("--rate", type=RATE, required=True, help="To all destinations together, like 10/s or 500/h.")
@lasting
def limit(source: str, rate: str, duration: str | None) -> None:
    """Send from an address no faster than a rate. The rest goes from another, or waits."""
    request = LimitSource(source=source, rate=rate, duration=duration)
    done = Link(may_create=True).call(catalog.LIMIT_SOURCE, request)
    output.report(done, f"Limited mail from {done.source} to {rate} {terms(done)}")


@sources.command()
@click.argument("source")
@click.option("--class", "mail_class", help="End only this class's pause.")
@only_kind
@only_id
def resume(source: str, mail_class: str | None, only: Any, id: str | None) -> None:
    """End an address's pauses and limits, the relay's own too. Its warm-up goes on."""
    done = Link().call(
        catalog.RESUME_SOURCE, ResumeSource(source=source, mail_class=mail_class, only=only, id=id)
    )
    text = f"There was no such pause or limit on {done.source}."
    if done.lifted:
        text = f"Resumed mail from {done.source}. This ended {'; '.join(map(what_ended, done.lifted))}."
    if done.remaining:
        text += " An operator's pause or limit is still on it; see `relay sources list`."
    output.report(done, text)
