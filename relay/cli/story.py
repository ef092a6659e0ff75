"""One message's story, for a person."""

from collections.abc import Sequence
from typing import Final

import click
import msgspec

from relay.admin.operations.results import ExplainedRow, Story
from relay.cli import output
from relay.store.events import Event

_NAMES_SHOWN: Final = 5


def print_story(story: Story) -> None:
    origin = ", ".join(
        filter(None, [story.client and f"from {story.client}", story.user and f"as {story.user}"])
    )
    age = output.ago(story.created, story.now)
    output.fields({
        "Queue ID": story.queue_id,
        "From": story.sender or "<> (a report, which never bounces)",
        "Subject": story.subject,
        "Message-ID": story.message_id,
        "Accepted": f"{output.local(story.created)} ({age} ago) {origin}".strip(),
        "Class": story.mail_class,
        "Size": output.size(story.size),
        "Tag": story.tag,
        "Metadata": msgspec.json.encode(story.metadata).decode() if story.metadata else "",
    })  # fmt: skip
    print_fates(story.recipients)
    output.say()
    several = len(story.recipients) > 1
    output.table(
        ("Time", "Event", "Recipient", "Try", "Detail"),
        [
            (
                output.local(event.time),
                event.type,
                event.recipient * several,
                event.attempt or "",
                detail_of(event),
            )
            for event in story.events
        ],
    )


def print_fates(rows: Sequence[ExplainedRow]) -> None:
    """Recipients that share a fate are told of together."""
    fates: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        name = f"{row.recipient} (for {row.alias})" if row.alias else row.recipient
        fates.setdefault((row.state.value, row.explanation, row.reply), []).append(name)
    for (state, explanation, reply), names in fates.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        who = click.style(output.printable(", ".join(names[:_NAMES_SHOWN]) + more), bold=True)
        click.echo(f"\n{who}: {output.coloured(state)}")
        output.paragraph(explanation, indent=2)
        if reply:
            output.paragraph(f"Last reply: {reply}", indent=2)


def detail_of(event: Event) -> str:
    if event.type in ("held", "released"):
        return ""
    if event.type == "cancelled":
        return {"replaced": "replaced by a newer message", "user": "by its user"}.get(
            event.reason, "by an operator"
        )
    labels = [event.reason, event.cause, event.feedback_type]
    if event.destination:
        labels += ["by an operator" * (event.scope == "operator"), event.mail_class, event.sender_domain]
        labels.append(event.until and f"until {output.local(event.until)}")
    label = ", ".join(filter(None, labels))
    said = f"{event.host}: {event.reply}" if event.host and event.host not in event.reply else event.reply
    return f"({label}) {said}" if label and said else label or said
