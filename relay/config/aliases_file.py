"""Reading a file in the format of aliases(5), as sendmail and Postfix do."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from relay.config.errors import SettingsError
from relay.core.address import BadAddress, parse_address

_QUOTED: Final = r'"(?:[^"\\]|\\.)*+"?'  # A quote that is never closed takes the rest of its line.
_ENTRY: Final = re.compile(rf'({_QUOTED}|[^\s:"]+)\s*:(.*)')
_BEFORE_COMMENT: Final = re.compile(rf'(?:{_QUOTED}|\([^()]*+\)|[^"#]|(?<=[^\s,:])#)*+(?=#)')
_TOKEN: Final = re.compile(rf'\([^()]*+\)|<[^<>]*+>|(?:{_QUOTED}|[^\s,"<(])++|\S')
DEV_NULL: Final = "/dev/null"
_INCLUDE: Final = ":include:"
_DEEPEST: Final = 20


class Entry(NamedTuple):
    where: str  # The file and the line.
    targets: list[str]  # Whole addresses, or DEV_NULL. It is empty if the included files are.


class AliasesFile:
    """Raises SettingsError, which names the line. `paths` gains each file before it is opened."""

    def __init__(self, path: Path, hostname: str, paths: list[Path]) -> None:
        self._hostname, self._paths = hostname, paths
        self._known = set(paths)
        self._included: dict[Path, list[str]] = {}
        self.entries: dict[str, Entry] = {}  # By whole address, in lower case.
        self.warnings: list[str] = []
        for (where, first), *more in self._logical_lines(path):
            if not (found := _ENTRY.fullmatch(first)):
                raise SettingsError(
                    where, "expected a name, a colon and its targets, as in root: ana@example.com"
                )
            words = [(place, word) for place, text in [(where, found[2]), *more] for word in _words(text)]
            if not words:
                raise SettingsError(where, "has no target; write /dev/null to discard the mail")
            entry = Entry(where, self._targets(words, (path,)))
            name = self._address(found[1], where).lower()
            if (earlier := self.entries.setdefault(name, entry)) is not entry:
                self.warnings.append(f"{where}: is ignored, since {earlier.where} has the same name")

    def _lines(self, path: Path, named_at: str) -> Iterator[tuple[str, str]]:
        """Each line that has more than a comment, with where it is."""
        if path not in self._known:
            self._known.add(path)
            self._paths.append(path)
        try:
            text = path.read_text("utf-8-sig", "replace")  # Old files have comments in Latin-1.
        except (OSError, ValueError) as error:
            raise SettingsError(
                named_at, f"cannot read {path}: {getattr(error, 'strerror', error)}"
            ) from None
        for number, line in enumerate(text.split("\n"), 1):
            if kept := (found[0] if (found := _BEFORE_COMMENT.match(line)) else line).rstrip():
                yield f"{path}, line {number}", kept

    def _logical_lines(self, path: Path) -> list[list[tuple[str, str]]]:
        """A line continues an entry if it is indented, or if the line before it ends in a backslash."""
        entries: list[list[tuple[str, str]]] = []
        goes_on = False
        for where, line in self._lines(path, "aliases_file"):
            if not (entries and (goes_on or line[0].isspace())):
                entries.append([])
            entries[-1].append((where, line.removesuffix("\\").strip()))
            goes_on = line.endswith("\\")
        return entries

    def _targets(self, words: list[tuple[str, str]], trail: tuple[Path, ...]) -> list[str]:
        targets: list[str] = []
        for where, word in words:
            word = word.removeprefix("\\")  # It asks for the local mailbox, and there are none.
            plain = word.strip('"')
            if plain.lower().startswith(_INCLUDE):
                targets += self._include(trail[-1].parent / plain[len(_INCLUDE) :].strip(), where, trail)
            elif not plain.startswith(("|", "/")):
                targets.append(self._address(word, where))
            elif plain == DEV_NULL:
                targets.append(DEV_NULL)
            else:
                kind = "a program" if plain.startswith("|") else "a file"
                raise SettingsError(
                    where, f"the relay cannot deliver to {kind}; give an address or /dev/null"
                )
        return list(dict.fromkeys(targets))

    def _include(self, path: Path, where: str, trail: tuple[Path, ...]) -> list[str]:
        if path in trail or len(trail) > _DEEPEST:
            raise SettingsError(where, f"{path} includes itself, or is nested more than {_DEEPEST} deep")
        if path not in self._included:
            words = [(place, word) for place, text in self._lines(path, where) for word in _words(text)]
            if not words:
                self.warnings.append(f"{where}: {path} lists nobody")
            self._included[path] = self._targets(words, (*trail, path))
        return self._included[path]

    def _address(self, word: str, where: str) -> str:
        try:
            return parse_address(re.sub(r'^"([^\s"]+)"$', r"\1", word), self._hostname)
        except BadAddress as error:
            raise SettingsError(where, f"{word[:80]!r} is not a name or an address: {error}") from None


def _words(text: str) -> Iterator[str]:
    """Commas or spaces part the targets. Of "Ana Lee <ana@example.com> (home)", only the address counts."""
    words: list[str] = []
    for token in [*_TOKEN.findall(re.sub(rf"(?i){_INCLUDE}\s+", _INCLUDE, text)), ","]:
        if token == ",":
            yield from words
            words = []
        elif token.startswith("<") and token.endswith(">"):
            # What came before the brackets is a display name, unless it is plainly a target of its own.
            yield from (word for word in words if re.match(r'"?[|/:]|[^"]*@', word))
            yield token[1:-1].strip()
            words = []
        elif not (token.startswith("(") and token.endswith(")")):
            words.append(token)
