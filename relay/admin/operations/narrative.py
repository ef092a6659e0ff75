"""Where a recipient's mail stands, why, and what happens next, in plain words."""

from typing import Final, Literal

from relay.admin.operations.later_feedback import told
from relay.admin.operations.outlooks import Outlook
from relay.admin.operations.results import WaitsFor
from relay.admin.operations.times import Present, roughly
from relay.core.bounces.explain import explain
from relay.core.ids import queue_id
from relay.core.model import BY_USER, NEVER, Cause, Recipient, Stage, State
from relay.core.pacing.blocks import Block
from relay.core.suppression.rules import why_suppressed
from relay.scheduler.overview import SlowConnection
from relay.scheduler.waits import Wait, Why

_AWAITED: Final = {
    Stage.DNS: "an address",
    Stage.CONNECT: "a connection and a greeting",
    Stage.EHLO: "the answer to EHLO",
    Stage.TLS: "the TLS handshake",
    Stage.AUTH: "the answer to our login",
    Stage.MAIL: "the answer to the sender and recipients",
    Stage.END: "the answer to the message",
}
# These are not about the destination, so they are none of its states.
_OWN_KINDS: Final[dict[Why, WaitsFor]] = {
    Why.FORBIDDEN: "route",
    Why.WARMING: "warming",
    Why.ABSENT: "absent",
}
OUTLAST_A_RETRY: Final = {
    "scheduled": "its sender set a later time",
    "paused": "an operator paused its destination, its class or our address",
    "limited": "its destination or our address has reached a limit",
    "warming": "our address is warming up, and has sent its day's allowance",
    "absent": "no running relay has our address",
    "route": "it needs a route that rewrites its From field",
    "user": "its user is suspended or removed",
    "domain": "its sender's domain may not be used",
    "key": "its DKIM key cannot be used",
    "suppressed": "the address is suppressed",
}


def kind_of(why: Why, block: Block | None) -> Literal["paused", "down", "limited", "slowed"]:
    """A site that puts everything off is shown as down, unless it says that we are too fast."""
    if why is Why.REFUSING:
        return "slowed" if block and block.last.cause is Cause.RATE_LIMITED else "down"
    return (
        "paused"
        if why is Why.PAUSED
        else "down"
        if why in (Why.DOWN, Why.ABSENT)
        else "slowed"
        if why is Why.SLOWED
        else "limited"
    )


def kind_of_wait(wait: Wait) -> WaitsFor:
    if wait.hindrance:
        return wait.hindrance.kind
    return _OWN_KINDS.get(wait.why) or kind_of(wait.why, wait.block)


def waits_for(outlook: Outlook) -> WaitsFor | None:
    """For a queued row."""
    standing = outlook.standing
    if standing.sending or outlook.stop:
        return "sending" if standing.sending else "suppressed"
    if standing.wait:
        return kind_of_wait(standing.wait)
    return "connection" if standing.slow else None


def outlasts_a_retry(row: Recipient, outlook: Outlook, now: float) -> str:
    """What would still keep an unfinished row after a retry or a release, if anything would."""
    why = "scheduled" if row.message.options.send_at > now else waits_for(outlook) or ""
    return why if why in OUTLAST_A_RETRY else ""


def awaited(slow: SlowConnection, now: float) -> str:
    stall = slow.stall
    return f"{roughly(now - stall.since)} for {_AWAITED[stall.stage]} from {stall.host}"


def narrate(row: Recipient, outlook: Outlook, present: Present) -> str:
    if not row.finished:
        return _waiting(row, outlook, present)
    return " ".join([_ended(row, outlook, present), *(told(one, present) for one in outlook.later)])


def _ended(row: Recipient, outlook: Outlook, present: Present) -> str:
    at = present.at(row.finished)
    if row.state is State.DELIVERED and not row.host:
        return f"Ended at {at} without being sent. {row.reply}."  # It was caught, or discarded by an alias.
    if row.state is State.DELIVERED:
        tries = f", at attempt {row.attempts}" if row.attempts > 1 else ""
        return f"Delivered to {row.host} at {at}{tries}."
    if row.state is State.CANCELLED:
        by = "a newer message with the same replace key" if row.reason == "replaced" else _who_asked(row)
        return f"Cancelled at {at} by {by}. No bounce was sent."
    text = f"Failed at {at}. {explain(row.cause, row.reason, row.status)}"
    if row.resent_as:
        return f"{text} It was resent as {queue_id(row.resent_as)}."
    if not outlook.has_body:
        return f"{text} Its content is no longer kept, so it cannot be resent."
    return f"{text} It cannot be resent while the address is suppressed." if outlook.stop else text


def _waiting(row: Recipient, outlook: Outlook, present: Present) -> str:
    now, at, standing, due = present.now, present.at, outlook.standing, outlook.due
    by_host, gives_up = f" by {row.host}" if row.host else "", f"gives up {at(row.message.expires)}"
    if outlook.stop:
        when = f"at {at(due)}" if now < due < NEVER else "when its turn comes"
        return f"{why_suppressed(outlook.stop)}. Unless that entry is removed, it fails unsent {when}."
    if row.state is State.HELD:
        by = _who_asked(row)
        return f"Held by {by}. It is not tried until it is released; the relay {gives_up}."
    wait, slow = standing.wait, standing.slow
    if standing.sending:
        return (
            f"Being sent. The relay has waited {awaited(slow, now)}."
            if slow
            else "Being sent at this moment."
        )
    why = []
    if row.cause == Cause.GREYLISTED:
        why.append(f"Greylisted{by_host}. Nothing is wrong.")
    elif row.cause and not (wait and wait.block and wait.block.closed):
        why.append(f"Deferred{by_host}. {explain(row.cause)}")
    elif row.message.options.send_at > now:
        why.append("Scheduled by its sender.")
    if wait:
        why.append(_held_back(wait, present))
    if slow and row.due <= now:
        why.append(f"A connection to {slow.site} has waited {awaited(slow, now)}.")
    if due <= now:
        plan = "It goes as soon as its turn comes; the relay"
    elif due < NEVER:
        plan = f"Next try {at(due)} (in {roughly(due - now)});"
    else:
        plan = "No further try is planned; the relay"
    return " ".join([*why, f"{plan} {gives_up}."])


def _held_back(wait: Wait, present: Present) -> str:
    if wait.hindrance:
        return wait.hindrance.why
    key, block = wait.key, wait.block
    where = "all destinations" if key.destination == "*" else key.destination
    if wait.why is Why.WARMING:
        return (
            f"Our address {key.source} is warming up, and has sent {where} its day's allowance of such mail."
        )
    if wait.why is Why.ABSENT:
        return f"No running relay has our address {key.source}."
    way = f"from our address {key.source}" if key.source and key.destination == "*" else f"to {where}"
    if wait.why is Why.PAUSED:
        until = present.at(wait.until) if wait.until < NEVER else "it is resumed"
        what = f"{key.mail_class} mail" if key.mail_class else "mail"
        return f"An operator paused {what} {way} until {until}."
    if wait.why is Why.FORBIDDEN:
        return f"Its From field is not its login's own, and {where} would not rewrite it."
    if block is None:
        return f"Mail {way} has reached a rate, quota or connection limit that is set on this relay."
    if key.traits.domain:
        where = f"{key.traits.domain} at {where}"
    if sender := block.blamed_sender:
        where += f" from {sender}"
    elif block.blamed_user:
        where += f" from the user {block.blamed_user}"
    where += f" from our address {key.source}" if key.source else ""
    if kind_of(wait.why, block) == "slowed":
        return f"Mail to {where} goes slowly, because it objected to our pace at {present.at(block.last_at)}."
    ours = "" if block.last.answered else f" {block.last.reply.removesuffix('.')}."
    return (
        f"All such mail to {where} is waiting. {explain(block.last.cause or '')}{ours}"
        " The relay probes with one message at a time, and the first success releases the rest."
    )


def _who_asked(row: Recipient) -> str:
    return "its user" if row.reason == BY_USER else "an operator"
