"""`relay queue`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar, get_args

import click
import msgspec

from relay.admin.operations import catalog
from relay.admin.operations.problems import misshapen
from relay.admin.operations.requests import (
    ChangeQueue,
    Filter,
    GroupBy,
    GroupQueue,
    Heard,
    ListQueue,
    Order,
    ShowMessage,
)
from relay.admin.operations.results import Breakdown, Changed, Row, Rows
from relay.cli import output
from relay.cli.link import Link
from relay.cli.listing import PAGE, print_pages
from relay.cli.options import WHEN, limit_option, most_shown, one_of
from relay.cli.output import counted
from relay.cli.story import print_story
from relay.core.model import Cause, State

F = TypeVar("F", bound=Filter)

_FINISHED: Final = {State.DELIVERED, State.FAILED, State.CANCELLED}
_A_STEP: Final = 2000  # Recipients between two reports of progress.
_MOST_LISTED: Final = 20
_ASKS_FIRST: Final = {
    "cancel": "Cancel {} for good?",
    "resend": "Send to {} again?",
}
_DONE: Final = {
    "retry": "Retrying {} now.",
    "hold": "Holding {}.",
    "release": "Released {}.",
    "cancel": "Cancelled {}.",
    "resend": "Queued {} again.",
}


def _filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """One for each field of `Filter`. Queue ids are arguments."""
    special: dict[str, dict[str, Any]] = {
        "state": {"type": one_of([*State, "all"]), "multiple": True, "metavar": "STATE"},
        "cause": {"type": one_of(Cause), "metavar": "CAUSE"},
        "feedback": {"type": one_of(get_args(Heard)), "metavar": "TYPE"},
        **{name: {"type": WHEN} for name in ("older_than", "newer_than", "finished_within")},
    }
    for field in reversed(msgspec.structs.fields(Filter)):
        name, text = field.encode_name, field.type.__metadata__[-1].description
        if name == "state":
            text = f"{', '.join(State)} or all. May be repeated."
        if name != "queue_id":
            command = click.option(f"--{name.replace('_', '-')}", name, help=text, **special.get(name, {}))(
                command
            )
    return click.argument("queue_id", nargs=-1, metavar="[ID]...")(command)


def _request(kind: type[F], filters: dict[str, Any], **more: object) -> F:
    given = {name: value for name, value in filters.items() if value is not None}
    if "all" in given["state"]:
        given["state"] = list(State)
    try:
        return msgspec.convert(given | more, kind)
    except msgspec.ValidationError as error:
        raise misshapen(error) from None


@click.group()
def queue() -> None:
    """Find mail and see why it waits; retry, hold, cancel, resend."""


@queue.command("list")
@_filter_options
@click.option(
    "--group-by",
    type=one_of(get_args(GroupBy)),
    metavar="FIELD",
    help=f"Count by {', '.join(get_args(GroupBy))}.",
)
@click.option(
    "--order",
    type=one_of(get_args(Order)),
    help="Which come first. Default: oldest; in a table of finished mail, newest.",
)
@limit_option
def list_rows(group_by: str | None, order: str | None, limit: int | None, **filters: Any) -> None:
    """A row for each recipient.

    Without --state, an ID or --message-id, only mail that is queued or held.
    """
    link, most = Link(), most_shown(limit)
    if group_by:
        _print_groups(link, _request(GroupQueue, filters, by=group_by, limit=min(most, 10_000)))
        return
    history = _FINISHED.union(["all"]).intersection(filters["state"]) and not output.wants_json()
    request = _request(
        ListQueue, filters, order=order or ("newest" if history else "oldest"), limit=min(most, PAGE)
    )
    if request.state or request.queue_id or request.message_id or request.feedback or request.finished_within:
        if_none = "No mail matches."
    else:
        if_none = "No such mail is waiting. To search finished mail too, add --state all."
        if_none = if_none if any(filters.values()) else "The queue is empty."
    print_pages(
        map(_tell_of_refusals, link.pages(catalog.QUEUE, request)),
        lambda page: page.recipients,
        _print_rows,
        most=most,
        if_none=if_none,
    )


def _tell_of_refusals(page: Rows) -> Rows:
    for event in page.refused:
        when = output.ago(event.time, page.now)
        output.note(f"Refused {when} ago, and never queued: {event.recipient}: {event.reply}")
    return page


def _print_rows(rows: Sequence[Row], page: Rows) -> None:
    def next_try(row: Row) -> str:
        if row.waits_for in ("sending", "paused", "suppressed"):
            return row.waits_for
        if row.waits_for in ("user", "domain", "key"):
            return f"waits for its {row.waits_for}"
        return output.ahead(row.next_attempt, page.now) if row.next_attempt else ""

    output.table(
        ("Queue ID", "Recipient", "State", "Class", "Age", "Tries", "Next", "Cause", "Last reply"),
        [
            (
                row.queue_id, row.recipient, ", ".join([row.state.value, *row.feedback]), row.mail_class,
                output.ago(row.created, page.now), row.attempts, next_try(row),
                row.cause or row.reason, row.reply,
            )
            for row in rows
        ],
        cut=True,
    )  # fmt: skip


def _print_groups(link: Link, request: GroupQueue) -> None:
    found = link.call(catalog.GROUPS, request)
    if output.wants_json():
        output.print_json(
            *({request.by: group.value, "recipients": group.recipients} for group in found.groups)
        )
    elif found.groups:
        nothing = {"sender": "<>", "reply": "(not tried yet)", "client": "(the relay itself)"}.get(
            request.by, "(none)"
        )
        output.table(
            ("Recipients", request.by.title()),
            [(one.recipients, one.value or nothing) for one in found.groups],
        )
    else:
        output.note("No mail matches.")
    if found.group_count > len(found.groups):
        output.note(
            f"These are the largest of {found.group_count:,} groups, with {found.total:,} recipients in all."
        )


@queue.command()
@click.argument("queue_id", metavar="ID")
def show(queue_id: str) -> None:
    """Every attempt, why it waits, and what happens next."""
    story = Link().call(catalog.SHOW, ShowMessage(queue_id=queue_id))
    if output.wants_json():
        output.print_json(story)
    else:
        print_story(story)


def _add_change(action: str) -> None:
    operation = catalog.CHANGES[action]

    @queue.command(action, help=f"{operation.summary}\n\nBy queue id, or by the filters of `queue list`.")
    @_filter_options
    @click.option("--all", "everything", is_flag=True, help="Needed when there is no ID and no filter.")
    @click.option("--dry-run", is_flag=True, help="Only say how many recipients it would touch.")
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first.", hidden=action not in _ASKS_FIRST)
    def change(everything: bool, dry_run: bool, yes: bool, **filters: Any) -> None:
        if not everything and all(value in (None, ()) for value in filters.values()):
            raise click.UsageError(f"give a queue id or a filter; to {action} everything, say --all")
        link, request = Link(), _request(ChangeQueue, filters, all=everything, dry_run=True)
        asks = action in _ASKS_FIRST and not (yes or request.queue_id) and sys.stdin.isatty()
        plan = link.call(operation, msgspec.structs.replace(request, breakdown=dry_run or asks))
        if plan.breakdown and plan.matched:
            _print_breakdown(plan.breakdown)
        if dry_run:
            output.report(
                {"matched": plan.matched}, f"This would {action} {counted(plan.matched, 'recipient')}."
            )
            return
        if asks and plan.matched:
            question = _ASKS_FIRST[action].format(counted(plan.matched, "recipient"))
            click.confirm(question, abort=True, err=True)
        request = msgspec.structs.replace(request, dry_run=False, limit=_A_STEP, cursor=plan.cursor or "")
        done = Changed(skipped=plan.skipped)
        try:
            for step in link.pages(operation, request) if plan.matched else ():
                _add(done, step)
                output.progress(f"{done.matched:,} of {plan.matched:,}")
        except BaseException:
            output.progress("")
            output.note(f"Stopped after at least {done.changed:,} of {counted(plan.matched, 'recipient')}.")
            raise
        output.progress("")
        _print_changed(action, done)
        if (done.skipped or request.queue_id) and not (done.changed or done.in_flight or done.pending):
            raise click.exceptions.Exit(1)


def _print_breakdown(breakdown: Breakdown) -> None:
    for name, found in (("class", breakdown.classes), ("tag", breakdown.tags)):
        groups = ", ".join(f"{one.value or '(none)'} {one.recipients:,}" for one in found.groups)
        output.note(f"By {name}: {groups}{', and more' if found.group_count > len(found.groups) else ''}.")
    if breakdown.without_content:
        output.note(f"No longer kept, so not to be resent: {breakdown.without_content:,}.")


def _add(done: Changed, step: Changed) -> None:
    done.matched += step.matched
    done.changed += step.changed
    done.in_flight += step.in_flight
    done.pending += step.pending
    done.note_still_waiting(step.still_waiting)
    done.skipped += step.skipped
    done.resent += step.resent


def _print_changed(action: str, done: Changed) -> None:
    if output.wants_json():
        output.print_json(done)
        return
    moved = done.changed - sum(one.recipients for one in done.still_waiting if action == "retry")
    if moved > 0:
        output.say(_DONE[action].format(counted(moved, "recipient")))
    elif not (done.still_waiting or done.in_flight or done.pending or done.skipped):
        output.say(f"Nothing to {action}: no mail matches.")
    for one in done.still_waiting:
        output.say(f"Not sent now, because {one.because}: {one.recipients:,}.")
    for resent in done.resent[:_MOST_LISTED]:
        output.say(f"  {resent.original} is now {resent.queue_id}")
    if done.in_flight:
        output.say(
            f"Being sent just now: {done.in_flight:,}. The {action} applies only to those that are deferred."
        )
    if done.pending:
        output.say(
            f"With a relay that has not answered: {done.pending:,}."
            f" The {action} is stored, and is carried out before any of them is tried again."
        )
    if done.skipped:
        output.say(f"Could not {action} {counted(len(done.skipped), 'recipient')}:")
    for skipped in done.skipped[:_MOST_LISTED]:
        output.say(f"  {skipped.queue_id} {skipped.recipient}: {skipped.why}")
    if max(len(done.resent), len(done.skipped)) > _MOST_LISTED:
        output.note(f"Only the first {_MOST_LISTED} are listed.")


for _action in catalog.CHANGES:
    _add_change(_action)
