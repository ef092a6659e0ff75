"""Which addresses stand in for a recipient, by [aliases] and by `aliases_file`."""

import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from relay.config.aliases_file import DEV_NULL, AliasesFile, Entry
from relay.config.errors import SettingsError, key_path
from relay.config.settings import Settings
from relay.config.values import PatternIndex, ascii_pattern
from relay.config.watched import Watched

_DEEPEST: Final = 100


class Aliases:
    """An exact address outranks a pattern, and an earlier pattern a later one. Aliases may name aliases.

    The file's names count as exact addresses, and yield only to those of the table.
    """

    def __init__(
        self, table: Mapping[str, Sequence[str]], hostname: str = "", file: AliasesFile | None = None
    ) -> None:
        self._hostname, self._file = hostname, file
        self._own_domains = {hostname, socket.gethostname().lower(), "localhost", "localhost.localdomain"}
        self._direct: dict[str, Entry] = {}
        for name, targets in table.items():
            try:
                if not targets:
                    raise ValueError("needs at least one address; mail is never dropped")
                # A bare name, as in /etc/aliases, would take over that name at every customer's domain.
                if "@" not in name:
                    raise ValueError(f'needs a domain; write "{name}@*" for any')
                if name.startswith("@"):
                    raise ValueError(f'write "*{name}" for everyone at that domain')
                if (plain := ascii_pattern(name).lower()) in self._direct:
                    raise ValueError("is listed twice; case does not count")
                self._direct[plain] = Entry(key_path("aliases", name), list(targets))
            except ValueError as error:
                raise SettingsError(key_path("aliases", name), str(error)) from None
        self._patterns = PatternIndex(name for name in self._direct if "*" in name or "?" in name)
        self._direct = (file.entries if file else {}) | self._direct
        self._final: dict[str, tuple[str, ...]] = {}
        for name in self._direct:
            self._follow(name, ())

    def expand(self, address: str, *, was_bare: bool = False) -> tuple[str, ...]:
        """Empty for /dev/null and for an empty list.

        `was_bare` says that the sender gave only a name, and sendmail the domain.
        """
        name = self._name_for(address, was_bare) if self._direct else None
        return tuple(one for one in self._final[name] if one != DEV_NULL) if name else (address,)

    def expand_own(self, address: str) -> tuple[str, ...]:
        """For the relay's own mail, which has no client to try again once an empty list has been filled.

        It then keeps its address, so it stays in sight in the queue. Only /dev/null drops it.
        """
        return self.expand(address) or (() if self.discards(address) else (address,))

    def discards(self, address: str, *, was_bare: bool = False) -> bool:
        """Whether the file names /dev/null for it. An empty list may only be in the middle of a rewrite."""
        name = self._name_for(address, was_bare)
        return name is not None and DEV_NULL in self._final[name]

    def warnings(self) -> list[str]:
        """What is probably a mistake in the file."""
        if not self._file:
            return []
        ends = {address for name in self._file.entries for address in self._final[name]}
        local = sorted(one for one in ends if one.rpartition("@")[2].lower() in self._own_domains)
        return self._file.warnings + [f"mail ends at {one}, but the relay has no mailboxes" for one in local]

    def _name_for(self, address: str, was_bare: bool = False) -> str | None:
        if address.lower() in self._direct:
            return address.lower()
        if self._file:
            local, _, domain = address.lower().rpartition("@")
            for name in (local, local.partition("+")[0]) if was_bare or domain in self._own_domains else ():
                if f"{name}@{self._hostname}" in self._file.entries:
                    return f"{name}@{self._hostname}"
        return self._patterns.first_match(address)

    def _follow(self, name: str, trail: tuple[str, ...]) -> tuple[str, ...]:
        if name in trail:
            raise SettingsError(self._direct[name].where, f"is a loop: {' -> '.join([*trail, name])}")
        if len(trail) > _DEEPEST:
            raise SettingsError(self._direct[trail[0]].where, f"leads through more than {_DEEPEST} aliases")
        if name not in self._final:
            found: list[str] = []
            for target in self._direct[name].targets:
                onward = None if target == DEV_NULL else self._name_for(target)
                # An alias that names itself keeps a copy, as "root@*" = ["root@example.com"] must.
                found += self._follow(onward, (*trail, name)) if onward not in (None, name) else [str(target)]
            self._final[name] = tuple(dict.fromkeys(found))
        return self._final[name]


def watched_aliases(settings: Settings) -> Watched[Aliases]:
    """Raises SettingsError. Each use looks at the files, so that an edit holds for the very next message."""
    paths: list[Path] = [settings.aliases_file] if settings.aliases_file else []

    def build() -> Aliases:
        file = AliasesFile(paths[0], settings.hostname, paths) if paths else None
        return Aliases(settings.aliases, settings.hostname, file)

    return Watched(paths, build, every=0)
