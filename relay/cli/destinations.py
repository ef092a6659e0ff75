"""`relay destinations`."""

from collections.abc import Sequence
from typing import Any

import click

from relay.admin.operations import catalog
from relay.admin.operations.requests import Limit, ListDestinations, Pause, Resume
from relay.admin.operations.results import Destination, Lifted, Overridden, Restraint, SourceOverridden
from relay.cli import output
from relay.cli.link import Link
from relay.cli.listing import PAGE, print_pages
from relay.cli.options import RATE, WHEN, limit_option, most_shown
from relay.cli.output import counted

lasting = click.option(
    "--for", "duration", type=WHEN, help="How long, like 2h, or until what date. Default: until `resume`."
)
only_kind = click.option(
    "--only", type=click.Choice(["paused", "limited", "down", "slowed"]), help="End only this kind."
)
only_id = click.option("--id", help="End only this one. `list` shows each id in brackets.")


@click.group()
def destinations() -> None:
    """See how destinations are doing; pause, slow or resume one.

    A destination is a recipient domain, a site as `list` names it, a route's name, or '*' for all.
    """


@destinations.command("list")
@click.argument("search", default="")
@click.option("--troubled", is_flag=True, help="Only those that are down, paused, limited or slowed.")
@limit_option
def list_destinations(search: str, troubled: bool, limit: int | None) -> None:
    """Each destination's state, learned limits and last reply."""
    most = most_shown(limit)
    print_pages(
        Link().pages(
            catalog.DESTINATIONS, ListDestinations(search=search, troubled=troubled, limit=min(most, PAGE))
        ),
        lambda page: page.destinations,
        lambda found, page: print_destinations(found, page.now),
        most=most,
        if_none="No destination is in trouble." if troubled else "No such destination has had mail lately.",
    )


def print_destinations(found: Sequence[Destination], now: str) -> None:
    def detail(one: Destination) -> str:
        parts = [in_words(restraint, now) for restraint in one.restraints]
        parts += [f"Used {quota.used:,} of {quota.rate}." for quota in one.quotas]
        parts += [
            f"{pause.recipients:,} wait for the pause of {pause.mail_class or 'all'} mail"
            f" to {_name(pause.destination)}."
            for pause in one.paused_elsewhere
        ]
        parts += [f"{sender.why} Waiting here: {sender.queued:,}." for sender in one.held_senders]
        if one.overlaps:
            parts.append("Its mail is also counted where it goes.")
        if one.domains and one.domains != [one.destination] and one.destination != "*":
            parts.append(f"Mail for {', '.join(one.domains)}.")
        return " ".join(parts)

    output.table(
        ("Destination", "State", "Queued", "Connections", "Detail"),
        [
            (
                one.destination, one.state.replace("_", " "), one.queued,
                f"{one.connections} of {one.most_connections}" if one.most_connections else "", detail(one),
            )
            for one in found
        ],
    )  # fmt: skip


def in_words(one: Restraint, now: str) -> str:
    """With the id that `resume --id` takes, if it can be resumed."""
    return _sentence(one, now) + (one.id and f" [{one.id}]")


def _sentence(one: Restraint, now: str) -> str:
    ends = output.ahead(one.until, now) if one.until else ""
    whose = _whose(one)
    match one.kind:
        case "paused":
            what = f"Class {one.mail_class} paused" if one.mail_class else "Paused"
            instead = one.fallback and f"; its mail goes by {one.fallback}"
            return f"{what} by an operator{whose}{instead}{ends and f'; resumes {ends}'}."
        case "limited" if not one.rate:
            return f"At an operator's limit{whose}{ends and f'; more room {ends}'}."
        case "limited":
            return f"Limited to {one.rate} by an operator{whose}{ends and f'; ends {ends}'}."
        case "warming":
            return f"{one.source} is warming up; more room {ends}."
        case "down" if not one.since:
            return f"{one.reply} {one.source}."
        case "over_quota":
            return f"Quota reached; more room {ends}."
        case "stalled":
            return f"{one.reply}."
    reply = f"{output.ago(one.replied or now, now)} ago: {one.reply.removesuffix('.')}."
    if one.kind == "slowed":
        return f"Slowed to {one.rate}{whose}. Last refusal {reply}"
    probe = ends and f", next probe {ends}"
    return f"Down {output.ago(one.since or now, now)}{whose} ({one.cause}){probe}. Last failure {reply}"


def _whose(one: Restraint) -> str:
    parts = {"to": one.domain, "from": one.sender_domain, "from the user": one.user, "through": one.source}
    whose = "".join(f" {word} {name}" for word, name in parts.items() if name)
    return whose and f" for mail{whose}"


@destinations.command()
@click.argument("destination")
@click.option("--class", "mail_class", help="Only this class.")
@click.option("--no-fallback", is_flag=True, help="Keep its mail waiting even if it has a fallback route.")
@lasting
def pause(destination: str, mail_class: str | None, no_fallback: bool, duration: str | None) -> None:
    """Send nothing to a destination. Its mail goes by its fallback route, or waits and still expires."""
    request = Pause(
        destination=destination, mail_class=mail_class, duration=duration, fallback=not no_fallback
    )
    done = Link(may_create=True).call(catalog.PAUSE, request)
    output.report(done, f"Paused {mail_class or 'all'} mail to {_name(done.destination)} {terms(done)}")


@destinations.command()
@click.argument("destination")
@click.option("--rate", type=RATE, required=True, help="Like 10/s or 500/h.")
@lasting
def limit(destination: str, rate: str, duration: str | None) -> None:
    """Send to a destination no faster than a rate."""
    done = Link(may_create=True).call(
        catalog.LIMIT, Limit(destination=destination, rate=rate, duration=duration)
    )
    output.report(done, f"Limited mail to {_name(done.destination)} to {rate} {terms(done)}")


@destinations.command()
@click.argument("destination")
@click.option("--class", "mail_class", help="End only this class's pause.")
@only_kind
@only_id
def resume(destination: str, mail_class: str | None, only: Any, id: str | None) -> None:
    """End a destination's pauses and limits, the relay's own too, and say what they were."""
    done = Link().call(
        catalog.RESUME, Resume(destination=destination, mail_class=mail_class, only=only, id=id)
    )
    name = _name(done.destination)
    text = f"There was no such pause or limit on {name}."
    if done.lifted:
        text = f"Resumed mail to {name}. This ended {'; '.join(map(what_ended, done.lifted))}."
    if done.remaining:
        text += f" An operator's pause or limit is still on: {', '.join(done.remaining)}."
    output.report(done, text)


def what_ended(one: Lifted) -> str:
    where = _name(one.destination)
    if one.kind == "paused":
        way = f"from {one.source}" if one.source else f"to {where}"
        return f"an operator's pause of {one.mail_class or 'all'} mail {way}"
    if one.kind == "limited":
        return f"an operator's limit of {one.rate} on {one.source or where}"
    what = "learned pace" if one.kind == "slowed" else f"back-off ({one.cause})"
    return f"the {what} at {where}{_whose(one)}"


def _name(destination: str) -> str:
    return "all destinations" if destination == "*" else destination


def terms(done: Overridden | SourceOverridden) -> str:
    until = f"until {output.local(done.until)}" if done.until else "until it is resumed"
    if isinstance(done, Overridden) and done.fallback:
        return f"{until}. Its mail goes by {done.fallback} meanwhile; to keep it waiting, add --no-fallback."
    return f"{until}. Waiting for it now: {counted(done.queued, 'recipient')}."
