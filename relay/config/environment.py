"""The RELAY_* variables, which override the settings file."""

import copy
import json
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final

from relay.config.errors import SettingsError, blamed_on, key_path, nearest
from relay.config.tables import Raw, Table, bare_type, check_shape, fields_of, is_table, secret_named_by
from relay.config.values import DurationOrOff, HostOrOff, Networks, Patterns, Rates, SmtpUrl

# The short names, and what each sets. Only these count: Kubernetes injects others, like RELAY_PORT.
VARIABLES: Final = {
    "RELAY_HOSTNAME": "hostname",
    "RELAY_DATA_DIR": "data_dir",
    "RELAY_LISTEN": "listeners__0__address",
    "RELAY_TRUSTED_NETWORKS": "listeners__0__trusted_networks",
    "RELAY_ROUTE_URL": "routes",
    "RELAY_HTTP_LISTEN": "http__address",
    "RELAY_STORE_URL": "store__url",
}
_PREFIX: Final = "RELAY__"
# What Kubernetes injects for a service whose name starts with "relay--".
_is_service_link: Final = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=(tcp|udp)://)").match
_TRUTHS: Final = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)


def _words_of(name: str) -> list[str]:
    """The keys in a variable's name. There are none if it gives no setting."""
    path = name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else VARIABLES.get(name)
    return [] if path is None else path.split("__")


def variables_for(key: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that give this top-level setting, or a part of it."""
    return {name: environ[name] for name in environ if key in map(str.lower, _words_of(name)[:1])}


def _order(name: str) -> tuple[bool, list[str]]:
    """Later ones win: a long name over the short ones that an image sets, and a key over its whole table."""
    return name.startswith(_PREFIX), [word.upper().zfill(9) for word in _words_of(name)]


class Environment:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._given = [
            (name, environ[name])
            for name in sorted(filter(_words_of, environ), key=_order)
            if not _is_service_link(f"{name}={environ[name]}")
        ]
        self._origins: dict[str, str] = {}  # The variable that gave each setting.

    def over(self, raw: Raw, top: type[Table]) -> Raw:
        """The content of a settings file, with the variables' values in it."""
        check_shape(top, raw)
        raw = copy.deepcopy(raw) if self._given else raw
        for name, text in self._given:
            with blamed_on(name):
                kind, keys, replaced = _find(top, _words_of(name), raw)
                if not (text or _holds_list(kind)):  # Compose passes a variable that is not set as empty.
                    continue
                if name == "RELAY_ROUTE_URL":
                    value: object = [_route(text)]
                else:
                    value = str(Path(text).absolute()) if name == "RELAY_DATA_DIR" else _value(kind, text)
                self._origins[_put(raw, keys, value, replaced)] = name
            with self.blamed():
                check_shape(top, raw)
        return raw

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error in a setting that came from a variable names the variable."""
        try:
            yield
        except SettingsError as error:
            for setting, name in reversed(self._origins.items()):
                if error.where == setting or error.where.startswith((f"{setting}.", f"{setting}[")):
                    within = "" if error.where == setting or name in VARIABLES else f"{error.where}: "
                    raise SettingsError(name, within + error.problem) from None
            raise


def _find(kind: Any, words: list[str], raw: Any) -> tuple[Any, list[str | int], list[str]]:
    """The type of the setting that a variable's words name, and the keys that lead to it.

    For a secret it also gives all three forms, since the variable replaces whichever the file has.
    """
    keys: list[str | int] = []
    secret = None
    for word in words:
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if is_table(kind):
            key, fields = word.lower(), fields_of(kind)
            if not (secret := secret_named_by(kind, key)) and key not in fields:
                raise ValueError(f"there is no such setting; {nearest(key, fields)}")
            kind = bare_type(fields[key].type) if key in fields else str
        elif origin is dict and word:
            # A shell allows only letters, digits and underscores in a name.
            known = {re.sub(r"\W", "_", name).upper(): name for name in raw or ()}
            new = word.lower() if word.isupper() else word
            if keys[-1] == "destinations" and "_" in word and word not in known:
                raise ValueError(
                    "an underscore could be a dot or a hyphen; give a new domain in RELAY__DESTINATIONS"
                )
            key = known.get(word, new.replace("_", "-") if keys[-1] == "headers" else new)
            kind = bare_type(members[1])
        elif _holds_tables(kind):
            most = len(raw or ()) or int(keys == ["listeners"])  # There is a listener by default.
            if not (word.isdecimal() and int(word) <= most):
                raise ValueError(f"{keys[-1]} is a list, so a number from 0 to {most} must follow it")
            keys.append(number := int(word))
            kind, raw = members[0], raw[number] if number < len(raw or ()) else None
            continue
        else:
            raise ValueError(f"there is no such setting; {keys[-1]} has no key {word.lower()!r}")
        keys.append(key)
        raw = (raw or {}).get(key)
    return kind, keys, [secret, f"{secret}_file", f"{secret}_env"] if secret else []


def _put(place: Any, keys: list[str | int], value: object, replaced: list[str]) -> str:
    """Gives the setting's path, as errors name it."""
    where = ""
    for key, inner in zip(keys, [*keys[1:], None], strict=True):
        if isinstance(key, int):
            where += f"[{key}]"
            place += [{} for _ in range(key + 1 - len(place))]
        else:
            where = key_path(where, key)
            place.setdefault(key, [] if isinstance(inner, int) else {})
        if inner is not None:
            place = place[key]
    for other in replaced:
        place.pop(other, None)
    place[key] = value
    return where


def _holds_tables(kind: Any) -> bool:
    return typing.get_origin(kind) is tuple and is_table(typing.get_args(kind)[0])


def _holds_list(kind: Any) -> bool:
    if typing.get_origin(kind) is tuple:
        return not _holds_tables(kind)
    return isinstance(kind, type) and issubclass(kind, Networks | Patterns | Rates)


def _value(kind: Any, text: str) -> object:
    """The setting's type says how to read the text, so that a password of digits stays text."""
    word = text.strip().lower()
    if kind is bool:
        if word not in _TRUTHS:
            raise ValueError("expected true or false")
        return _TRUTHS[word]
    if kind in (int, float):
        with suppress(ValueError):
            return kind(word)
        raise ValueError("expected a whole number" if kind is int else "expected a number")
    if kind in (HostOrOff, DurationOrOff) and word in ("false", "off"):
        return False
    if _holds_list(kind):
        if isinstance(items := _literal(text), list):
            return items
        parts = re.split(r"[,\s]" if kind is Networks else ",", text)
        return [item for part in parts if (item := part.strip())]
    if is_table(kind) or typing.get_origin(kind) in (dict, tuple):
        if not isinstance(whole := _literal(text), list if _holds_tables(kind) else dict):
            raise ValueError(
                f"expected {'a list' if _holds_tables(kind) else 'a table'} in JSON or inline TOML"
            )
        return whole
    return text


def _literal(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text.strip()}")["value"]
    return None


def _route(text: str) -> Raw:
    url = SmtpUrl.read(text)
    route = {
        "hosts": [str(url.endpoint)],
        "implicit_tls": url.implicit_tls,
        "username": url.username,
        "password": url.password,
    }
    return {key: value for key, value in route.items() if value}
