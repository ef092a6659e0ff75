"""Declaring tables of settings, and reading TOML into them with errors that name the key."""

import enum
import os
import re
import tomllib
import types
import typing
import unicodedata
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec
from msgspec.structs import FieldInfo

from relay.config.errors import SettingsError, key_path, nearest
from relay.config.values import Secret, Value, text_of

Raw = dict[str, Any]

_EXPECTED: Final[dict[object, str]] = {
    bool: "true or false, without quotes",
    int: "a whole number, without quotes",
    float: "a number, without quotes",
    str: "text in quotes",
}


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


T = TypeVar("T", bound=Table)


def doc(text: str, example: object = None) -> msgspec.Meta:
    return msgspec.Meta(description=text, examples=None if example is None else [example])


@cache
def fields_of(table: type[Table]) -> dict[str, FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(table)}


def bare_type(hint: Any) -> Any:
    """Without its annotations and its `| None`."""
    while typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType):
        hint = typing.get_args(hint)[0]
    return hint


def is_table(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Table)


def secret_named_by(kind: type[Table], key: str) -> str | None:
    """The secret x, if the key is x, x_file or x_env."""
    fields = fields_of(kind)
    name = key if key in fields else re.sub(r"_(file|env)\Z", "", key)
    return name if name in fields and bare_type(fields[name].type) is Secret else None


def read_file(path: Path) -> Raw:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SettingsError(str(path), f"cannot be read: {error.strerror}") from error
    except UnicodeError:
        raise SettingsError(str(path), "is not UTF-8 text; save it again as UTF-8") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(str(path), f"is not valid TOML: {error}. {_advice(str(error), text)}") from None


def _advice(error: str, text: str) -> str:
    """The line itself is never shown, since it may hold a secret."""
    if place := re.search(r"line ([0-9]+), column ([0-9]+)", error):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if character == "`":
            return "Remove the ``` lines that were copied with it."
        if not character.isascii():  # A web page's spaces and quotes look like the right ones.
            return f"There is a {unicodedata.name(character, 'strange character')} there; type it again."
    if error.startswith("Cannot"):
        return "Each key and [table] may be given only once."
    return 'Text, durations and sizes need straight quotes, as in lifetime = "5d".'


def read_table(kind: type[T], raw: Raw, folder: Path) -> T:
    """Relative paths start at `folder`."""
    table: T = _Reader(kind, folder).table(kind, raw, "")
    return table


def check_shape(kind: type[Table], raw: Raw) -> None:
    """Like `read_table`, but a required key may be missing, since the environment may yet give it."""
    _Reader(kind, Path(), is_whole=False).table(kind, raw, "")


class _Reader:
    """Walks the tables itself, since msgspec's errors leave out a table's name, and converts the leaves."""

    def __init__(self, top: type[Table], folder: Path, *, is_whole: bool = True) -> None:
        self._top, self._folder, self._is_whole = top, folder, is_whole

    def table(self, kind: type[Table], raw: object, where: str) -> Any:
        fields, values = fields_of(kind), {}
        for key, value in _as_table(raw, where).items():
            name, _, how = key.rpartition("_")
            path = key_path(where, key)
            if key in fields:
                name, value = key, self._value(fields[key].type, value, path)
            elif secret_named_by(kind, key):
                value = self._secret(how, value, path)
            else:
                raise SettingsError(path, f"there is no such setting; {self._hint(kind, key, value, where)}")
            if fields[name].name in values:
                raise SettingsError(path, f"give only one of {name}, {name}_file and {name}_env")
            values[fields[name].name] = value
        if not self._is_whole:
            return None
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise SettingsError(key_path(where, key), "is required")
        return kind(**values)

    def _hint(self, kind: type[Table], key: str, value: object, where: str) -> str:
        section, _, name = where.partition(".")
        top = fields_of(self._top)
        if name and isinstance(value, dict) and section in top and _origin(top[section].type) is dict:
            return f"a name with dots needs quotes, as in [{key_path(section, f'{name}.{key}')}]"
        if where and key in top and _origin(top[key].type) is None:
            return f"move {key} above the first [table]"
        return nearest(key, fields_of(kind))

    def _secret(self, how: str, raw: object, where: str) -> Secret:
        if how == "file":
            return Secret(file=self._value(Path, raw, where))
        if not (isinstance(raw, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", raw)):
            raise SettingsError(where, 'expected the name of a variable without its $, like "SMTP_PASSWORD"')
        return Secret(env=raw)

    def _value(self, hint: Any, raw: object, where: str) -> Any:
        kind = bare_type(hint)
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if is_table(kind):
            return self.table(kind, raw, where)
        if origin is dict:
            pairs = _as_table(raw, where).items()
            return {key: self._value(arguments[1], value, key_path(where, key)) for key, value in pairs}
        if origin is tuple and is_table(arguments[0]):
            if not isinstance(raw, list):
                raise SettingsError(where, f"may be repeated, so it needs double brackets: [[{where}]]")
            return tuple(self.table(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(raw))
        items = raw if isinstance(raw, list) and origin is tuple else [raw]
        for item in items:
            _check_choice(arguments[0] if origin is tuple else kind, item, where)
        try:
            return msgspec.convert(items if origin is tuple else raw, hint, dec_hook=self._leaf)
        except msgspec.ValidationError as error:
            raise SettingsError(where, _in_words(str(error), kind)) from None

    def _leaf(self, kind: type, raw: object) -> object:
        if issubclass(kind, Value):
            return kind.read(raw)
        text = str(raw) if isinstance(raw, Path) else text_of(raw)
        if not text or re.search(r"[\0-\x1f]", text):  # As "C:\temp" has.
            raise ValueError("expected a path, not empty and without control characters")
        return self._folder / os.path.expanduser(text)


def _origin(hint: Any) -> Any:
    return typing.get_origin(bare_type(hint))


def _as_table(raw: object, where: str) -> Raw:
    if not isinstance(raw, dict):
        header = re.sub(r"\[[0-9]+\]", "", where)
        raise SettingsError(where, f"must be a table, written [{header}]")
    return raw


def _check_choice(kind: Any, raw: object, where: str) -> None:
    choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        choices = tuple(member.value for member in kind)
    if choices and raw not in choices:
        raise SettingsError(where, f"{raw!r} is not one of {', '.join(map(repr, choices))}")


def _in_words(message: str, kind: Any) -> str:
    """msgspec's own messages speak of Python's types."""
    message = message.split(" - at `")[0]
    if not message.startswith("Expected `"):
        return message
    if bound := re.search(r"` (>=|<=|>) (\S+)$", message):
        relation = {">=": "at least", "<=": "at most", ">": "more than"}[bound[1]]
        return f"must be {relation} {bound[2]}"
    return "needs at least one value" if "of length" in message else f"expected {_EXPECTED.get(kind, 'text')}"
