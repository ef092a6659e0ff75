"""`relay report`."""

import sys
from typing import Any, get_args

import click
import msgspec

from relay.admin.operations import catalog
from relay.admin.operations.problems import misshapen
from relay.admin.operations.reports import report_as_csv
from relay.admin.operations.requests import MOST_REPORT_ROWS, AskReport, ReportBy
from relay.admin.operations.results import Report
from relay.admin.operations.times import roughly
from relay.cli import output
from relay.cli.link import Link
from relay.cli.options import limit_option, most_shown, one_of
from relay.store.rollups import COUNTS


def _fields(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    words = (word.strip() for text in given for word in text.split(","))
    return [one_of(get_args(ReportBy)).convert(word, option, context) for word in words if word]


@click.command()
@click.option("--since", metavar="WHEN", help="So long ago, like 30d, or a date or time. Default: 30d.")
@click.option("--until", metavar="WHEN", help="Likewise; it is not included. Default: now.")
@click.option(
    "--by",
    multiple=True,
    callback=_fields,
    metavar="FIELD,...",
    help=f"A row for each: {', '.join(get_args(ReportBy))}.",
)
@click.option("--user", help="Only this user's mail.")
@click.option("--sender-domain", help="Only mail from this domain.")
@click.option("--class", help="Only this class.")
@click.option("--tag", help="Only mail with this tag.")
@click.option("--site", help="Only this site, as `destinations list` names it.")
@click.option("--source", help="Only mail from this address of ours.")
@click.option("--cause", help="Only refusals with this cause.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@limit_option
def report(as_csv: bool, limit: int | None, **given: Any) -> None:
    """Counts, rates and times to delivery, long after the mail itself is forgotten."""
    if as_csv and output.wants_json():
        raise click.UsageError("give --csv or --json, not both")
    given["limit"] = min((limit or sys.maxsize) if as_csv else most_shown(limit), MOST_REPORT_ROWS)
    try:
        request = msgspec.convert({name: one for name, one in given.items() if one is not None}, AskReport)
    except msgspec.ValidationError as error:
        raise misshapen(error) from None
    found = Link().call(catalog.REPORT, request)
    if as_csv:
        sys.stdout.buffer.write(report_as_csv(found))
    elif output.wants_json():
        output.print_json(*found.rows)
    elif found.rows:
        _print_table(found)
    span = " to ".join(time[:16].replace("T", " ") for time in (found.since, found.until))
    output.note(f"{'From' if found.rows else 'There was no such mail from'} {span} {found.time_zone}.")
    if found.caveat:
        output.note(found.caveat)
    if len(found.rows) < found.row_count:
        output.note(f"These are {len(found.rows):,} of {found.row_count:,} rows. See --limit and --since.")


def _print_table(found: Report) -> None:
    rows = msgspec.to_builtins(found.rows)
    if len(rows) > 1:
        rows.append(msgspec.to_builtins(found.total) | dict.fromkeys(found.by, " ") | {found.by[0]: "Total"})
    counts = [name for name in COUNTS if name in COUNTS[:4] or rows[-1][name]]
    headings = [name.replace("_", " ").capitalize() for name in (*found.by, *counts, *found.limits)]
    cells = [
        [
            *(row[name] or "-" for name in found.by),
            *(row[name] for name in counts),
            *(_rate(row[name], limit) for name, limit in found.limits.items()),
            *(_wait(row[name]) for name in ("p50_seconds", "p95_seconds")),
        ]
        for row in rows
    ]
    output.table([*headings, "Median", "95%"], cells)
    if any((row[name] or 0) >= limit for row in rows for name, limit in found.limits.items()):
        output.note("! marks a rate at which the large providers object.")


def _rate(rate: float | None, limit: float) -> str:
    return "" if rate is None else f"{rate:.2%}{' !' * (rate >= limit)}"


def _wait(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.2g}s" if seconds < 10 else roughly(seconds)
