"""The kinds of value that settings have, beyond TOML's own."""

import fnmatch
import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Final, Self
from urllib.parse import unquote

from relay.config.watched import Watched
from relay.core import units
from relay.core.address import BadAddress, parse_domain, strict_address
from relay.core.pacing.warm_up import USUAL_STEPS

_LINE_BREAKS: Final = "\r\n"  # Editors and `echo` leave one after a secret, and it is never part of it.


def text_of(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {value!r}")
    return value


def _list_of(value: object) -> list[str]:
    return [text_of(item) for item in (value if isinstance(value, list) else [value])]


class Value:
    """Read from TOML by `read`, and written back by `written`."""

    @classmethod
    def read(cls, value: object) -> Self:
        raise NotImplementedError

    def written(self) -> Any:
        return str(self)


class _Compound(Value):
    """One that is not also a number or a text. Two are equal if they are written alike."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compound) and self.written() == other.written()

    def __hash__(self) -> int:
        return hash(str(self.written()))


class Duration(Value, float):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str):
            raise ValueError(f'a duration needs a unit and quotes, like "90s", "5m" or "5d", not {value!r}')
        return cls(units.parse_duration(value))

    def written(self) -> Any:
        return units.format_duration(self)


class DurationOrOff(Duration):
    """Zero when switched off."""

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(0) if value is False else super().read(value)

    def written(self) -> Any:
        return super().written() if self else False


class WarmUp(Value, tuple[int, ...]):
    """Empty when switched off."""

    @classmethod
    def read(cls, value: object) -> Self:
        if isinstance(value, bool):
            return cls(USUAL_STEPS if value else ())
        if not (isinstance(value, list) and value and all(type(n) is int and 0 < n <= 10**12 for n in value)):
            raise ValueError("expected true, false, or each step's recipients a day, like [50, 100, 200]")
        if value != sorted(value):
            raise ValueError("a step must not be smaller than the one before it")
        return cls(value)

    def written(self) -> Any:
        return bool(self) if self in ((), USUAL_STEPS) else list(self)


class Size(Value, int):
    @classmethod
    def read(cls, value: object) -> Self:
        return cls(units.parse_size(str(value)))

    def written(self) -> Any:
        return units.format_size(self)


class Rates(Value, tuple[units.Rate, ...]):
    @classmethod
    def read(cls, value: object) -> Self:
        return cls(map(units.Rate, _list_of(value)))

    def written(self) -> Any:
        return str(self[0]) if len(self) == 1 else [str(rate) for rate in self]


class Address(Value, str):
    """A mail address."""

    @classmethod
    def read(cls, value: object) -> Self:
        try:
            return cls(strict_address(text_of(value).strip()))
        except BadAddress as error:
            raise ValueError(f"{value!r:.80} is not one plain address: {error}") from None


class Domain(Value, str):
    """In lower-case ASCII."""

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(parse_domain(text_of(value).strip().removesuffix(".")).lower())


class Host(_Compound):
    """A name or IP address, and a port."""

    default_port: int | None = None

    def __init__(self, endpoint: units.Endpoint) -> None:
        self.endpoint = endpoint

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(units.parse_endpoint(text_of(value), cls.default_port))

    def __str__(self) -> str:
        return str(self.endpoint)


def reachable(address: units.Endpoint) -> units.Endpoint:
    """A wildcard is an address to listen on, not one to connect to."""
    return address._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host))


class MailHost(Host):
    default_port = 25


class NameServer(Host):
    default_port = 53

    @classmethod
    def read(cls, value: object) -> Self:
        server = super().read(value)
        IPAddress.read(server.endpoint.host)
        return server


class HostOrOff(_Compound):
    def __init__(self, endpoint: units.Endpoint | None) -> None:
        self.endpoint = endpoint

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(None if value is False else units.parse_endpoint(text_of(value)))

    def written(self) -> Any:
        return str(self.endpoint) if self.endpoint else False


class SmtpUrl(Value):
    """smtp://user:password@host:587, or smtps:// for TLS from the first byte."""

    def __init__(
        self, endpoint: units.Endpoint, *, implicit_tls: bool = False, username: str = "", password: str = ""
    ) -> None:
        self.endpoint, self.implicit_tls = endpoint, implicit_tls
        self.username, self.password = username, password

    @classmethod
    def read(cls, value: object) -> Self:
        # Not urlsplit: providers' passwords hold "/" and "+", and people paste them as they are.
        scheme, _, rest = str(value).strip().partition("://")
        login, _, place = rest.rpartition("@")
        username, _, password = login.partition(":")
        try:
            port = {"smtp": 587 if login else 25, "smtps": 465}[scheme.lower()]
            endpoint = units.parse_endpoint(place.removesuffix("/"), port)
        except (KeyError, ValueError):  # Its text might show the password.
            raise ValueError("write it like smtp://user:password@host:587 or smtps://host") from None
        return cls(endpoint, implicit_tls=port == 465, username=unquote(username), password=unquote(password))

    def __str__(self) -> str:
        return f"{'smtps' if self.implicit_tls else 'smtp'}://{self.endpoint}"


class IPAddress(Value, str):
    @classmethod
    def read(cls, value: object) -> Self:
        text = text_of(value).strip()
        try:
            return cls(ipaddress.ip_address(text))
        except ValueError:
            raise ValueError(f"{text[:80]!r} is not an IP address") from None


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        # Postfix writes IPv6 networks in brackets.
        return ipaddress.ip_network(text.strip().removeprefix("[").replace("]", "", 1), strict=False)
    except ValueError:
        raise ValueError(
            f'{text[:80]!r} is not a network; write each like "10.1.0.0/16" or "2001:db8::/48"'
        ) from None


class Networks(_Compound):
    """`"192.0.2.1" in networks`, where an IPv4-mapped address counts as its IPv4 form."""

    _REMEMBERED: Final = 4096

    def __init__(self, networks: Iterable[str] = ()) -> None:
        self.networks = tuple(map(_network, networks))
        self._answers: dict[str, bool] = {}

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(_list_of(value))

    def written(self) -> Any:
        return [str(network) for network in self.networks]

    def __bool__(self) -> bool:
        return bool(self.networks)

    def __contains__(self, text: str) -> bool:
        answer = self._answers.get(text)
        if answer is None:
            try:
                address = ipaddress.ip_address(text)
            except ValueError:
                return False
            address = getattr(address, "ipv4_mapped", None) or address
            if len(self._answers) >= self._REMEMBERED:
                self._answers.clear()
            answer = self._answers[text] = any(address in network for network in self.networks)
        return answer


def _glob(pattern: str) -> str:
    return fnmatch.translate(pattern.replace("[", "[[]"))  # Brackets are common in subjects.


class Patterns(_Compound):
    """`text in patterns`: any of them matches the whole text, ignoring case. `*` and `?` are wild."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)

    @cached_property
    def _match(self) -> Callable[[str], object]:
        """Compiling is slow, and the patterns of most users are only ever listed."""
        return re.compile("|".join(map(_glob, self.patterns)) or "(?!)", re.IGNORECASE).match

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(_list_of(value))

    def written(self) -> Any:
        return list(self.patterns)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __contains__(self, text: str) -> bool:
        return self._match(text) is not None


def ascii_pattern(pattern: str) -> str:
    """A pattern for a domain or an address, with its domain in the form that the queue uses."""
    local, at, domain = pattern.strip().rpartition("@")
    labels = (label if label.isascii() else parse_domain(label) for label in domain.rstrip(".").split("."))
    return local + at + ".".join(labels).lower()


class MailPatterns(Patterns):
    """Patterns for domains or addresses."""

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(map(ascii_pattern, _list_of(value)))


class PatternIndex:
    """Very many patterns for domains or addresses. A text is tried only against those that end as it does."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._by_ending: dict[str, list[tuple[int, Patterns]]] = {}
        for place, pattern in enumerate(patterns):
            ending = pattern[max(map(pattern.rfind, "*?@")) + 1 :].lower()
            self._by_ending.setdefault(ending, []).append((place, Patterns([pattern])))
        self._lengths = set(map(len, self._by_ending))

    def first_match(self, text: str) -> str | None:
        """The earliest pattern that matches."""
        endings = (text[len(text) - length :].lower() for length in self._lengths if length <= len(text))
        likely = sorted(one for ending in endings for one in self._by_ending.get(ending, ()))
        return next((one.patterns[0] for _, one in likely if text in one), None)


class MissingSecret(Exception):
    """Its text says where the secret was looked for."""


def _read_secret(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig").strip(_LINE_BREAKS)
    except OSError as error:
        raise MissingSecret(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise MissingSecret(f"{file} is not UTF-8 text") from None


class Secret(Value):
    """Given in place, or read when it is needed from a file or an environment variable.

    Two are equal if they were given alike, so a password that changes in its file is the same setting.
    """

    def __init__(self, value: str = "", *, file: Path | None = None, env: str = "") -> None:
        self._value, self.file, self.env = value.strip(_LINE_BREAKS), file, env
        self._given = (value, file, env)
        self._watched: Watched[str] | None = None

    @classmethod
    def read(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, str) or not value.strip(_LINE_BREAKS):
            raise ValueError("expected text in quotes, not empty")
        return cls(value)

    def reveal(self) -> str:
        if self.env:
            self._value = os.environ.get(self.env, "").strip(_LINE_BREAKS)
        elif file := self.file:
            self._watched = self._watched or Watched([file], lambda: _read_secret(file), keep_last_good=False)
            self._value = self._watched.current()
        if not self._value:
            where = f"the environment variable {self.env}" if self.env else self.file or "the secret"
            raise MissingSecret(f"{where} is empty or not set")
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._given == other._given

    def __hash__(self) -> int:
        return hash(self._given)

    def __repr__(self) -> str:
        return "(hidden)"
