"""Reports: counts, rates and times to delivery, as the API gives them and as CSV."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Final

import msgspec

from relay.admin.operations.problems import invalid, parsed
from relay.admin.operations.requests import AskReport
from relay.admin.operations.results import File, Report, ReportRow
from relay.admin.operations.times import parse_start
from relay.clock import Clock
from relay.config.values import IPAddress
from relay.core.address import parse_domain
from relay.core.keys import NOWHERE, route_named_by
from relay.core.suppression.csv_files import safe_cell
from relay.core.units import format_time, parse_time
from relay.reports.periods import DAY, HOUR
from relay.reports.reading import Reading, Sums, TooLarge
from relay.reports.waits import percentiles
from relay.store.rollups import COUNTS, FIELDS, OTHER, Row

# Amazon SES reviews an account at these rates. Gmail asks for fewer complaints than this too.
LIMITS: Final = {"bounce_rate": 0.05, "complaint_rate": 0.001}
FIGURES: Final = (*COUNTS, *LIMITS, "p50_seconds", "p95_seconds")
_STEPS: Final = {"hour": HOUR, "day": DAY}
_INCOMPLETE: Final = (
    'In this period, rare values of a field that you filtered by were counted as "other".'
    " If yours was one of them, these figures are too low."
)
_LAST_TIME: Final = parse_time("9999-01-01T00:00:00Z")
_OWN_FIGURES: Final = slice(-len(COUNTS) - 1, None)


class ReportOperations:
    def __init__(self, clock: Clock, reading: Reading) -> None:
        self._clock, self._reading = clock, reading

    async def report(self, request: AskReport) -> Report:
        now = self._clock.now()
        since = parsed(lambda text: _moment(text, now), request.since, "since")
        until = parsed(lambda text: _moment(text, now), request.until, "until") if request.until else now
        if since > until:
            raise invalid("since: it is later than `until`; by default they are 30 days ago and the present")
        if until == now:  # The present moment is included, even at the very start of an hour.
            until += 0.001
        by = list(dict.fromkeys(request.by))
        given = msgspec.to_builtins(request)
        wanted = {
            name: parsed(partial(_as_stored, name), given[name], name) for name in FIELDS if name in given
        }
        step = min((_STEPS[name] for name in by if name in _STEPS), default=0)
        try:
            sums = await self._reading.sums(
                since, until, wanted, [name for name in by if name in FIELDS], step
            )
        except TooLarge:
            raise invalid("the report is too large; ask for a shorter time, or for fewer fields") from None
        return Report(
            now=format_time(now),
            since=format_time(sums.since),
            until=format_time(sums.until),
            time_zone="UTC",
            by=list(by),
            rows=await asyncio.to_thread(_rows, sums, by, request.limit),
            row_count=len(sums.rows),
            total=_row(sums.total, {}),
            limits=LIMITS,
            caveat="" if sums.is_complete else _INCOMPLETE,
        )


def _moment(text: str, now: float) -> float:
    return min(max(parse_start(text, now), 0), _LAST_TIME)


def _as_stored(field: str, text: str) -> str:
    """A value in another spelling would match nothing, and the report would say that there was no mail."""
    if "\0" in text:
        raise ValueError("it has a NUL character")
    if text in ("", OTHER):
        return text
    if field == "sender_domain":
        return parse_domain(text).lower()
    if field == "source":
        return str(IPAddress.read(text))
    if field == "site" and text != NOWHERE and route_named_by(text) is None:
        if not text.lower().startswith("mx:"):
            raise ValueError('its name starts with "mx:" or "route:"; a report by site shows the names')
        return text.lower()
    return text


def _rows(sums: Sums, by: Sequence[str], limit: int) -> list[ReportRow]:
    """In order of time, and then the busiest first."""
    names = ["mail_class" if name == "class" else name for name in by if name in FIELDS]
    times = [name for name in by if name in _STEPS]
    first = 1 if times else 0
    ordered = sorted(sums.rows, key=lambda row: (row[:first], -sum(row[_OWN_FIGURES][:-1]), row))
    rows = []
    for row in ordered[:limit]:
        values = dict(zip(names, row[first:], strict=False))
        for name in times:
            values[name] = _label(row[0], is_day=name == "day" or row[0] < sums.hours_since)
        rows.append(_row(row[_OWN_FIGURES], values))
    return rows


@lru_cache(maxsize=1024)
def _label(start: int, *, is_day: bool) -> str:
    return format_time(start)[:10] if is_day else f"{format_time(start)[:19]}Z"


def _row(figures: Row, values: dict[str, str]) -> ReportRow:
    accepted, delivered, deferred, failed, cancelled, bounced, complained, unsubscribed, waits = figures
    median, slow = percentiles(waits, (50, 95))
    return ReportRow(
        **values, accepted=accepted, delivered=delivered, deferred=deferred, failed=failed,
        cancelled=cancelled, bounced=bounced, complained=complained, unsubscribed=unsubscribed,
        bounce_rate=_rate(failed + bounced, delivered + failed), complaint_rate=_rate(complained, delivered),
        p50_seconds=median, p95_seconds=slow,
    )  # fmt: skip


def _rate(part: int, whole: int) -> float | None:
    """Feedback can be about mail from before the report's time, so the part may outgrow the whole."""
    return round(min(part / whole, 1.0), 6) if whole else None


def report_as_csv(report: Report) -> bytes:
    """Lines end in CRLF (RFC 4180 §2). No sender's text can pass for a formula."""
    lines = [",".join([*report.by, *FIGURES])]
    for row in msgspec.to_builtins(report.rows):
        figures = ("" if row[name] is None else str(row[name]) for name in FIGURES)
        lines.append(",".join([*(safe_cell(row[name]) for name in report.by), *figures]))
    return "".join(f"{line}\r\n" for line in lines).encode()


def report_as_file(report: Report) -> File:
    if len(report.rows) < report.row_count:  # CSV has no place to say that it is only a part.
        raise invalid(f"the report has {report.row_count} rows, which is more than `limit`")
    return File("report.csv", "text/csv", report_as_csv(report))
