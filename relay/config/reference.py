"""The example file and the manual's tables, made from the declarations."""

import textwrap
import typing
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import msgspec

from relay.config import defaults
from relay.config.errors import key_path
from relay.config.render import plain
from relay.config.settings import Destination, Route, Settings
from relay.config.tables import Table, bare_type, fields_of, is_table
from relay.config.values import Secret

_WIDTH: Final = 110
_NAME_SHOWN: Final = {"users": "billing", "classes": "default", "destinations": "*"}
_OPENING: Final = """\
## Every setting of the relay. To use one, remove the "# " before it and before its [table].
## A value is the default unless it is marked as an example. Relative paths start at this file's folder.
## A secret x can be given as x, x_file or x_env. Made by scripts/gen_config.py."""
# A route has a password or a token, not both, so the example needs a second.
_BEFORE: Final = {
    "[routes.oauth2]": """\
# [[routes]]
# name = "other"
# hosts = ["smtp.office365.com:587"]
# username = "relay@example.com\""""
}


class _Key(NamedTuple):
    name: str
    help: str
    default: Any  # None if there is none, or none that can be written.
    example: Any
    is_secret: bool
    is_required: bool


class _Section(NamedTuple):
    path: str
    header: str
    help: str
    keys: list[_Key]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key_path('', key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return msgspec.json.encode(value).decode()


def _key(table: type[Table], name: str) -> _Key:
    field = fields_of(table)[name]
    meta = next(meta for meta in field.type.__metadata__ if meta.description)
    default = None if field.default is msgspec.NODEFAULT else plain(field.default)
    example = meta.examples[0] if meta.examples else None
    if table is Destination:
        default = defaults.EVERY_SITE.get(name)
    elif table is Route and example is None:
        example = defaults.EVERY_SITE.get(name)
    default = None if default in ("", [], {}) and example is not None else default
    return _Key(name, meta.description, default, example, bare_type(field.type) is Secret, field.required)


def _sections(table: type[Table], path: str = "", header: str = "") -> Iterator[_Section]:
    keys, children = [], []
    for name, field in fields_of(table).items():
        kind, inner = bare_type(field.type), key_path(path, name)
        member = next(filter(is_table, typing.get_args(kind)), None)
        if is_table(kind):
            children.append((kind, inner, f"[{key_path(header.strip('[]'), name)}]"))
        elif member and typing.get_origin(kind) is tuple:
            children.append((member, inner, f"[[{inner}]]"))
        elif member:
            children.append((member, inner, f"[{key_path(inner, _NAME_SHOWN[name])}]"))
        else:
            keys.append(_key(table, name))
    yield _Section(path, header, table.__doc__ or "", keys)
    for child in children:
        yield from _sections(*child)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text.replace("`", ""), _WIDTH, initial_indent="## ", subsequent_indent="## ")


def _example_line(section: _Section, key: _Key) -> str:
    if key.is_secret:  # A made-up value in place could end up in use.
        return f'# {key.name}_file = "secrets/{section.path}.{key.name}"  # example'
    if key.example is None:
        return f"# {key.name} = {_toml(key.default)}"
    return f"# {key.name} = {_toml(key.example)}  # {'required' if key.is_required else 'example'}"


def example_file() -> str:
    lines = [_OPENING]
    for section in _sections(Settings):
        if section.header:
            lines += ["", "", *_comment(section.help)]
            lines += filter(None, [_BEFORE.get(section.header), f"# {section.header}"])
        for key in section.keys:
            lines += ["", *_comment(key.help), _example_line(section, key)]
    return "\n".join(lines) + "\n"


def _rows(keys: list[_Key]) -> Iterator[str]:
    yield from ("| Key | Default | Meaning |", "|---|---|---|")
    for key in keys:
        default = "required" if key.is_required else "" if key.default is None else f"`{_toml(key.default)}`"
        example = "" if key.example is None else f" Example: `{_toml(key.example)}`"
        yield f"| `{key.name}` | {default} | {key.help}{' A secret.' * key.is_secret}{example} |"


def reference_tables(table: type[Table]) -> str:
    """In Markdown."""
    blocks = []
    for section in _sections(table):
        blocks += [f"### `{section.header}`", section.help] if section.header else []
        blocks.append("\n".join(_rows(section.keys)))
    return "\n\n".join(blocks) + "\n"


def provider_table() -> str:
    lines = ["| Site | Connections | Messages per connection |", "|---|---|---|"]
    for name, caps in defaults.providers().items():
        lines.append(f"| `{name}` | {caps['connections']} | {caps['messages_per_connection']} |")
    return "\n".join(lines) + "\n"
