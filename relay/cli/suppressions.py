"""`relay suppressions`."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

import click
import msgspec

from relay.admin.operations import catalog
from relay.admin.operations.problems import Problem
from relay.admin.operations.requests import (
    AddSuppressions,
    ListSuppressions,
    NewSuppression,
    RemoveSuppression,
)
from relay.admin.operations.results import Imported, Suppression, Suppressions
from relay.admin.operations.sheets import as_csv, as_utf8, read_batches
from relay.cli import output
from relay.cli.link import Link
from relay.cli.listing import PAGE, print_pages
from relay.cli.options import WHEN, limit_option, most_shown, one_of
from relay.cli.output import counted
from relay.core.suppression.rules import Listing

T = TypeVar("T")


@click.group()
def suppressions() -> None:
    """See and change the list of addresses that are sent nothing."""


@suppressions.command("list")
@click.argument("search", default="")
@limit_option
def list_entries(search: str, limit: int | None) -> None:
    """The entries in force, or those whose address has SEARCH in it."""
    most = most_shown(limit)
    print_pages(
        Link().pages(catalog.SUPPRESSIONS, ListSuppressions(search=search, limit=min(most, PAGE))),
        lambda page: page.suppressions,
        _print_entries,
        most=most,
        if_none="No such address is suppressed." if search else "No address is suppressed.",
    )


def _print_entries(entries: Sequence[Suppression], page: Suppressions) -> None:
    if not page.enabled:
        output.note("suppression.enabled is false, so these entries stop nothing.")
    output.table(
        ("Address", "Reason", "Listed", "Expires", "For mail from", "Detail"),
        [
            (
                one.address, one.reason, output.local(one.created)[:10] if one.created else "",
                output.local(one.expires) if one.expires else "never", one.sender_domain, one.detail,
            )
            for one in entries
        ],
        cut=True,
    )  # fmt: skip


@suppressions.command()
@click.argument("addresses", nargs=-1, required=True, metavar="ADDRESS...")
@click.option(
    "--for", "duration", type=WHEN, help="How long, like 30d, or until what date. Default: for good."
)
@click.option(
    "--reason",
    type=one_of(Listing),
    default="manual",
    help="Decides which mail it stops. Default: manual, which stops all.",
)
@click.option("--note", default="", help="Why, for whoever reads the list later.")
def add(addresses: tuple[str, ...], duration: str | None, reason: str, note: str) -> None:
    """List addresses, or whole domains as *@example.net, so that they are sent nothing."""
    entries = [
        NewSuppression(address=one, reason=Listing(reason), expires=duration, detail=note)
        for one in addresses
    ]
    done = Link(may_create=True).call(catalog.SUPPRESS, AddSuppressions(entries=entries))
    who = addresses[0] if len(addresses) == 1 else counted(done.count, "address", "addresses")
    text = f"Suppressed {who} until {output.local(done.expires) if done.expires else 'removed'}."
    if done.listed_for_longer:
        text += f" Kept {counted(done.listed_for_longer, 'entry', 'entries')} that will last longer."
    output.report(done, text)


@suppressions.command()
@click.argument("addresses", nargs=-1, required=True, metavar="ADDRESS...")
@click.option("--reason", type=one_of(Listing), help="Only the entries with this reason. Default: all.")
@click.option("--sender-domain", help="Only the complaint or unsubscribe about this sender.")
def remove(addresses: tuple[str, ...], reason: str | None, sender_domain: str | None) -> None:
    """Let addresses have mail again, and forget their bounces, complaints and unsubscribes."""
    link, unlisted, listing = Link(), [], Listing(reason) if reason else None
    for address in addresses:
        try:
            done = link.call(
                catalog.UNSUPPRESS,
                RemoveSuppression(address=address, reason=listing, sender_domain=sender_domain),
            )
        except Problem as problem:
            if problem.status != 404:
                raise
            unlisted.append(str(problem))
        else:
            state = (
                f"is still listed as {done.still_listed_as}"
                if done.still_listed_as
                else "can have mail again"
            )
            if done.still_listed_for:
                state = f"is still listed for {', '.join(done.still_listed_for)}"
            output.report({"address": address} | msgspec.to_builtins(done), f"{address} {state}.")
    if unlisted:
        raise click.ClickException(output.printable("; ".join(unlisted)))


@suppressions.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--encoding", default="utf-8", metavar="NAME", help="Like utf-16 or cp1252. Default: UTF-8.")
@click.option("--reason", type=one_of(Listing), help="For lines that do not give their own. Default: manual.")
def import_file(file: BinaryIO, encoding: str, reason: str | None) -> None:
    """List the addresses in a CSV file, or - for standard input.

    Each line that cannot be used is reported, and makes the exit code 1; the others are imported.
    """
    try:
        data = as_utf8(file.read(), encoding)
    except (UnicodeError, LookupError) as error:
        advice = "Save it as CSV in UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252"
        raise click.ClickException(
            output.printable(f"cannot read {file.name} as text ({error}). {advice}")
        ) from None
    link, done = Link(may_create=True), Imported(0, [])
    for entries, bad_lines in _one_ahead(
        read_batches(data, time.time(), Listing(reason) if reason else None)
    ):
        if entries:
            added = link.call(catalog.SUPPRESS, AddSuppressions(entries=entries))
            done.imported += added.count - added.already_listed
            done.already_listed += added.already_listed
        done.bad_lines += bad_lines
        done.left_out += len(bad_lines)
        output.progress("")
        for bad in () if output.wants_json() else bad_lines:
            click.echo(output.printable(f"Line {bad.line}: {bad.problem}"), err=True)
        output.progress(f"{done.imported:,} imported")
    output.progress("")
    repeats = f"; {done.already_listed:,} already listed" if done.already_listed else ""
    left_out = f"; left out {counted(len(done.bad_lines), 'line')}" if done.bad_lines else ""
    output.report(done, f"Imported {counted(done.imported, 'address', 'addresses')}{repeats}{left_out}.")
    if done.bad_lines:
        raise click.exceptions.Exit(1)


def _one_ahead(batches: Iterator[T]) -> Iterator[T]:
    """The next batch is read while the relay stores this one."""
    with ThreadPoolExecutor(1) as reader:
        following = reader.submit(next, batches, None)
        while (batch := following.result()) is not None:
            following = reader.submit(next, batches, None)
            yield batch


@suppressions.command()
@click.argument("file", type=click.File("wb", lazy=True), default="-")
def export(file: BinaryIO) -> None:
    """Write the list as CSV that is safe to open in a spreadsheet, to FILE or standard output."""
    for number, page in enumerate(Link().pages(catalog.SUPPRESSIONS, ListSuppressions(limit=PAGE))):
        if output.wants_json():
            file.write(msgspec.json.Encoder().encode_lines(page.suppressions))
        else:
            file.write(as_csv(page.suppressions, header=not number))
    file.flush()
