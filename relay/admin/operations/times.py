"""Times as people say them."""

import contextlib
import re
from datetime import UTC, datetime, tzinfo
from itertools import pairwise
from typing import Final, NamedTuple
from zoneinfo import ZoneInfo

from relay.core.suppression.sheet_dates import parse_sheet_date
from relay.core.units import format_time, parse_duration

_UNITS: Final = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def roughly(seconds: float) -> str:
    """In the largest unit that fits and, if there are few of those, the next."""
    whole = max(0, round(seconds))
    for (unit, size), (smaller, its_size) in pairwise(_UNITS):
        count, rest = divmod(whole, size)
        if count:
            return f"{count}{unit}" + (
                f"{rest // its_size}{smaller}" if count < 10 and rest >= its_size else ""
            )
    return f"{whole}s"


class Present(NamedTuple):
    """The time and the time zone of whoever is told of other times. Without a zone, it is this machine's."""

    now: float
    zone: tzinfo | None = None

    def at(self, when: float) -> str:
        """With the day, unless it is today."""
        then, today = (datetime.fromtimestamp(one, UTC).astimezone(self.zone) for one in (when, self.now))
        return f"{then:%H:%M %Z}" if then.date() == today.date() else f"{then:%a %d %b %H:%M %Z}"


def zone_named(name: str) -> tzinfo | None:
    """None if this machine does not know it. Times name their zone, so they are right in any."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    return None


def parse_start(text: str, now: float) -> float:
    """A duration before now, or a date."""
    return parse_sheet_date(text) if _is_date(text) else now - parse_duration(text)


def parse_end(text: str, now: float) -> float:
    """A duration from now, or a date that is still to come."""
    end = parse_sheet_date(text) if _is_date(text) else now + parse_duration(text)
    if end <= now:
        raise ValueError(f"{format_time(end)} has passed, so it would stop nothing")
    return end


def _is_date(text: str) -> bool:
    """It has a year. Four digits before a unit, as in "3600s", are a duration."""
    return bool(re.search(r"\b[0-9]{4}(?:[-/]|\.[0-9]+\.|,? *$|,? +[0-9])", text))
