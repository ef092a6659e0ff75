"""What was heard of a recipient after its delivery, in plain words."""

from collections.abc import Sequence

from relay.admin.operations.times import Present
from relay.core.bounces.explain import explain
from relay.core.model import EventType
from relay.store.events import Later


def kinds_of(later: Sequence[Later]) -> list[str]:
    return list(dict.fromkeys(one.type for one in later))


def bounce_in(later: Sequence[Later]) -> str:
    details = [one.detail for one in later if one.type == EventType.BOUNCED]
    return str(details[-1].get("reply") or details[-1].get("status") or "") if details else ""


def told(later: Later, present: Present) -> str:
    at = present.at(later.time)
    if later.type == EventType.CONFIRMED:
        return f"The provider confirmed its delivery at {at}."
    if later.type == EventType.COMPLAINED:
        return f"It drew a complaint at {at}: the recipient reported it as spam."
    if later.type == EventType.UNSUBSCRIBED:
        return f"The recipient unsubscribed at {at}."
    if later.detail.get("reason") == "dropped":
        return f"It bounced later, at {at}: the provider dropped it without trying to deliver it."
    return f"It bounced later, at {at}. {explain(later.detail.get('cause', ''))}"
