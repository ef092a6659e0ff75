"""Kinds of option that several commands take."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, Final

import click

from relay.admin.operations.times import parse_start
from relay.cli import output
from relay.core.units import Rate, parse_duration, parse_endpoint

_SHOWN: Final = 50


class _Checked(click.types.StringParamType):
    """Text that stays text, once the relay's own reader has taken it."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return str(value)


DURATION: Final = _Checked("duration", parse_duration)
WHEN: Final = _Checked("duration|date", lambda text: parse_start(text, 0))
RATE: Final = _Checked("rate", Rate)
ENDPOINT: Final = _Checked("host:port", parse_endpoint)


def one_of(words: Iterable[object]) -> "click.Choice[str]":
    return click.Choice([str(word) for word in words], case_sensitive=False)


limit_option: Final = click.option(
    "--limit", "-n", type=click.IntRange(min=0), metavar="N",
    help=f"Show so many at most; 0 for all. Default: {_SHOWN} on a terminal, else all.",
)  # fmt: skip


def most_shown(limit: int | None) -> int:
    """A program that reads the output is never given a part of it unasked."""
    if limit is None and sys.stdout.isatty() and not output.wants_json():
        return _SHOWN
    return limit or sys.maxsize
