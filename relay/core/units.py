"""Durations, sizes, rates and times as people write them."""

import re
from datetime import UTC, datetime
from typing import Final, NamedTuple

_SECONDS: Final = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_SECONDS_BY_WORD: Final = _SECONDS | {
    word + plural: seconds
    for word, seconds in {
        "year": 365 * 86400, "month": 30 * 86400, "week": 604800, "day": 86400, "hour": 3600,
        "minute": 60, "min": 60, "second": 1, "sec": 1,
    }.items()
    for plural in ("", "s")
}  # fmt: skip
_BYTES: Final = {
    "": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12,
    "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40,
}  # fmt: skip
_NUMBER: Final = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"
_DURATION_PART: Final = re.compile(rf"{_NUMBER} *([a-z]+) *")
_DURATION: Final = re.compile(f"(?:{_DURATION_PART.pattern}){{1,6}}")
_SIZE: Final = re.compile(rf"{_NUMBER} *([a-z]*)")
_RATE: Final = re.compile(r"([0-9]{1,12}) */ *([smhd])")
_LONGEST: Final = 3650 * 86400


def parse_duration(text: str) -> float:
    """Seconds in a duration such as "90s", "1h30m" or "30 days". A month has 30 days."""
    lowered = text.strip().lower()
    parts = _DURATION_PART.findall(lowered) if _DURATION.fullmatch(lowered) else []
    if not parts or any(unit not in _SECONDS_BY_WORD for _, unit in parts):
        raise ValueError(f'{text[:40]!r} is not a duration; write it like "90s", "5m", "1h30m" or "5d"')
    seconds = sum(float(number) * _SECONDS_BY_WORD[unit] for number, unit in parts)
    if seconds > _LONGEST:
        raise ValueError(f"{text[:40]!r} is longer than ten years")
    return seconds


def format_duration(seconds: float) -> str:
    """The shortest text that `parse_duration` reads back, to the millisecond."""
    left, parts = round(seconds * 1000), []
    for unit in ("d", "h", "m", "s", "ms"):
        count, left = divmod(left, round(_SECONDS[unit] * 1000))
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def parse_size(text: str) -> int:
    """Bytes in a size such as "50MB" (powers of ten) or "64KiB" (powers of two)."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError(f'{text[:40]!r} is not a size; write a number of bytes, or like "500KB" or "50MB"')
    return int(float(found[1]) * _BYTES[found[2]])


def format_size(size: int) -> str:
    for unit in ("tb", "gb", "mb", "kb"):
        if size and size % _BYTES[unit] == 0:
            return f"{size // _BYTES[unit]}{unit.upper()}"
    return f"{size}B"


class Rate:
    """So many in each period of seconds."""

    __slots__ = ("count", "period")

    def __init__(self, text: str) -> None:
        found = _RATE.fullmatch(text.strip().lower())
        if not found or not int(found[1]):
            raise ValueError(f'{text[:40]!r} is not a rate; write it like "100/s", "600/m", "50/h" or "90/d"')
        self.count = int(found[1])
        self.period = int(_SECONDS[found[2]])

    @property
    def is_quota(self) -> bool:
        """Hourly and daily limits are allowances of recipients; shorter ones space out messages."""
        return self.period >= 3600

    def __str__(self) -> str:
        return f"{self.count}/{format_duration(self.period)[1:]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rate) and (self.count, self.period) == (other.count, other.period)

    def __hash__(self) -> int:
        return hash((self.count, self.period))


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str, default_port: int | None = None) -> Endpoint:
    """Read "host:port" or "[::1]:port"; with a default port, also a bare name or address."""
    text = text.strip()
    if "@" in text:  # Not quoted, as it may hold a password.
        raise ValueError("give only the host and port; a login goes in username and password")
    found = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    if found:
        port = int(found[3]) if found[3] else default_port
        if port is not None and port <= 65535:
            return Endpoint((found[1] or found[2]).lower(), port)
    elif default_port is not None and re.fullmatch(r"[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", text):
        return Endpoint(text.lower(), default_port)
    raise ValueError(f'{text[:80]!r} is not a host and port; write it like "127.0.0.1:2525" or "[::1]:2525"')


def parse_time(text: str) -> float:
    """An RFC 3339 time. One without a zone is ambiguous, so it is refused."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a time; write it like 2027-03-01T09:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{text[:40]!r} names no time zone; end it with Z or an offset such as +01:00")
    return moment.timestamp()


def format_time(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
