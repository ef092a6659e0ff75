"""`relay classify` and `relay schedule`: what the relay would do, without any mail."""

import itertools
import sys
from typing import Final

import click

from relay.cli import output
from relay.cli.options import one_of
from relay.config.causes import classifier_of
from relay.config.errors import nearest
from relay.config.load import load_settings
from relay.core.model import Stage, Verdict
from relay.core.pacing.retry import attempt_times
from relay.core.replies.reply import Reply
from relay.core.units import format_duration
from relay.core.verdict import Circumstances, refusal

_STAGES: Final = [stage for stage in Stage if stage not in (Stage.LOCAL, Stage.DNS)]
_MOST_ATTEMPTS_SHOWN: Final = 1000


@click.command()
@click.argument("replies", nargs=-1, metavar="[REPLY]...")
@click.option(
    "--route",
    is_flag=False,
    flag_value="",
    metavar="[NAME]",
    help="As from a route's host: this one, or one with a login.",
)
@click.option(
    "--stage", type=one_of(_STAGES), default="rcpt", help="The command that it answers. Default: rcpt."
)
@click.option("--sender", default="", metavar="ADDRESS", help="The envelope's sender, or its domain.")
@click.option("--author", default="", metavar="ADDRESS", help="The From header's address, or its domain.")
@click.option("--recipient", default="", metavar="ADDRESS", help="The address that was refused.")
def classify(
    replies: tuple[str, ...], route: str | None, stage: str, sender: str, author: str, recipient: str
) -> None:
    """Say what the relay makes of a server's reply.

    Without arguments, it reads one reply a line from standard input.
    """
    settings = load_settings(output.config_path())
    classifier = classifier_of(settings)
    doubts = {"": True} | {one.name: one.doubts_refusals for one in settings.routes}
    if any(one.mx and one.name == route for one in settings.routes):
        route = None  # Its replies are read as any MX host's are.
    if route and route not in doubts:
        raise click.BadParameter(
            f"there is no route {route!r}; {nearest(route, filter(None, doubts))}", param_hint="--route"
        )
    given = Circumstances(doubts_refusals=route is not None and doubts[route])
    rows = []
    for line in replies or (raw.decode("utf-8-sig", "replace") for raw in sys.stdin.buffer):
        if not line.strip():
            continue
        reply = Reply.parse(line)
        reading = classifier.read(
            reply,
            stage=Stage(stage),
            from_route=route is not None,
            sender_domain=sender.rpartition("@")[2],
            author_domain=author.rpartition("@")[2],
            recipient=recipient,
        )
        # Logs and bounces often quote a reply without its code; the status then says which kind it was.
        coded = Reply(reply.code or int(reply.status[0]) * 100 + 50, reply.text)
        outcome = refusal(Stage(stage), coded, reading, given, "", "")
        taken = reply.code // 100 == 2
        row = {
            "cause": None if taken else reading.cause,
            "scope": outcome.scope,
            "verdict": Verdict.DELIVERED if taken else outcome.verdict,
            "wait": outcome.wait,
            "reply": str(reply),
        }
        if output.wants_json():
            output.print_json(row)
        else:
            wait = format_duration(outcome.wait) if outcome.wait else ""
            rows.append((row["cause"] or "", row["scope"], row["verdict"], wait, reply))
    if rows:
        output.table(("Cause", "Scope", "Verdict", "Wait", "Reply"), rows, cut=True)


@click.command()
@click.argument("name", metavar="CLASS", default="default")
def schedule(name: str) -> None:
    """Show when a class's mail is tried, told of, and given up."""
    classes = load_settings(output.config_path()).classes
    if name not in classes:
        raise click.UsageError(f"there is no class {name!r}; {nearest(name, classes)}")
    chosen = classes[name]
    attempts = list(itertools.islice(attempt_times(chosen, chosen.lifetime), _MOST_ATTEMPTS_SHOWN + 1))
    steps: list[tuple[float, str, int | None]] = [
        (at, "attempt", number) for number, at in enumerate(attempts[:_MOST_ATTEMPTS_SHOWN], 1)
    ]
    ends = attempts[-1] if len(attempts) == chosen.max_attempts else chosen.lifetime
    if 0 < chosen.delay_notice < ends:
        steps.append((chosen.delay_notice, "delay_notice", None))
    steps.append((ends, "expiry" if ends == chosen.lifetime else "max_attempts", None))
    steps.sort(key=lambda step: step[0])
    if output.wants_json():
        output.print_json(
            *(
                {"seconds": float(at), "after": format_duration(at), "event": what, "attempt": n}
                for at, what, n in steps
            )
        )
        return
    words = {
        "delay_notice": "The sender is told of the delay",
        "expiry": "Fails: its lifetime is over",
        "max_attempts": "Fails: no attempts are left",
    }
    output.table(
        ("After", "Wait", "What happens if each attempt is deferred"),
        [
            (
                format_duration(at),
                format_duration(at - attempts[n - 2]) if n and n > 1 else "",
                words.get(what, f"Attempt {n}"),
            )
            for at, what, n in steps
        ],
    )
    if len(attempts) > _MOST_ATTEMPTS_SHOWN:
        output.note(f"Only the first {_MOST_ATTEMPTS_SHOWN:,} attempts are shown.")
    output.note(f"Class {name} has priority {chosen.priority}. Each wait varies by ±{chosen.jitter:.0%}.")
