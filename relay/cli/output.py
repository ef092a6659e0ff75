"""Printing for people and for programs. Whatever came from a sender or a remote server stays text."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Final

import click
import msgspec

from relay.admin.operations.times import roughly
from relay.core.replies.reply import clean_text
from relay.core.units import parse_time

JSON: Final = "relay.json"
_COLOURS: Final = {
    "delivered": "green", "ok": "green",
    "failed": "red", "down": "red", "bounced": "red", "complained": "red", "refused": "red",
    "held": "yellow", "paused": "yellow", "limited": "yellow", "slowed": "yellow", "over quota": "yellow",
    "deferred": "yellow", "delayed": "yellow",
}  # fmt: skip
_COLOURED_COLUMNS: Final = ("State", "Event")
_NARROWEST: Final = 24


def config_path() -> Path | None:
    path: Path | None = click.get_current_context().find_root().params["config"]
    return path


def wants_json() -> bool:
    return JSON in click.get_current_context().meta


def printable(text: str) -> str:
    return clean_text(text, len(text))


def print_json(*values: object) -> None:
    sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(values))
    sys.stdout.buffer.flush()


def say(text: str = "", *, bold: bool = False) -> None:
    click.secho(printable(text), bold=bold or None)


def paragraph(text: str, indent: int = 0) -> None:
    """Wrapped only for a terminal, so that grep finds whole lines."""
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, 110)
        click.echo(
            textwrap.fill(printable(text), width, initial_indent=" " * indent, subsequent_indent=" " * indent)
        )
    else:
        say(" " * indent + text)


def note(text: str) -> None:
    """For the person, not for a program that reads the output."""
    click.secho(printable(text), err=True, dim=True)


def report(value: object, text: str) -> None:
    if wants_json():
        print_json(value)
    else:
        paragraph(text)


def progress(text: str) -> None:
    """One line that is written over; empty text clears it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{printable(text)}", err=True, nl=False)


def fields(pairs: Mapping[str, str]) -> None:
    """Those without a value are left out."""
    width = max(map(len, pairs))
    for name, value in pairs.items():
        if value:
            click.echo(f"{click.style(name.ljust(width), dim=True)}  {printable(value)}")


def coloured(word: str) -> str:
    return click.style(printable(word), fg=_COLOURS.get(word.strip()))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, cut: bool = False) -> None:
    """On a terminal the last column gets the room that is left, and is wrapped or cut. Nothing else is."""
    from rich.cells import cell_len

    columns = []
    for heading, values in zip(headings, zip(*rows, strict=True), strict=False):
        cells = [heading, *(f"{v:,}" if isinstance(v, int) else printable(str(v)) for v in values)]
        if any(cells[1:]):
            width, numeric = max(map(cell_len, cells)), any(isinstance(v, int) for v in values)
            gaps = [" " * (width - cell_len(cell)) for cell in cells]
            columns.append(
                [gap + cell if numeric else cell + gap for gap, cell in zip(gaps, cells, strict=True)]
            )
    if sys.stdout.isatty():
        _fit_and_colour(columns, cut=cut)
    click.echo("\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True)))


def _fit_and_colour(columns: list[list[str]], *, cut: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    indent = sum(len(column[0]) + 2 for column in columns[:-1])
    room, last = console.width - indent, [Text(cell.rstrip()) for cell in columns[-1]]
    if room >= _NARROWEST and cut:
        for text in last:
            text.truncate(room, overflow="ellipsis")
        columns[-1] = [text.plain for text in last]
    elif room >= _NARROWEST:
        gutter = "\n" + " " * indent
        columns[-1] = [gutter.join(line.plain.rstrip() for line in text.wrap(console, room)) for text in last]
    else:  # No room beside the rest, so it goes under it.
        columns[-1] = ["", *(f"\n    {text.plain}" if text else "" for text in last[1:])]
    for column in columns:
        if column[0].strip() in _COLOURED_COLUMNS:
            column[1:] = map(coloured, column[1:])
        column[0] = click.style(column[0], dim=True)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def ago(time: str, now: str) -> str:
    return roughly(parse_time(now) - parse_time(time))


def ahead(time: str, now: str) -> str:
    seconds = parse_time(time) - parse_time(now)
    return f"in {roughly(seconds)}" if seconds >= 0.5 else "now"


def local(time: str) -> str:
    return f"{datetime.fromtimestamp(parse_time(time)).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def size(count: int) -> str:
    for name, unit in (("GB", 10**9), ("MB", 10**6), ("KB", 1000)):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return counted(count, "byte")
