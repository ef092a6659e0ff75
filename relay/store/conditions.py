"""A WHERE clause that is built piece by piece, with searches for text that both engines read alike."""

import unicodedata
from collections.abc import Sequence

from relay.core.address import with_a_labels
from relay.store.database import Database


class Conditions:
    """A value of None adds no condition. Case never matters in `like` and `containing`, in any script."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.parts: list[str] = []
        self.values: list[object] = []

    def __str__(self) -> str:
        return " AND ".join(self.parts)

    def add(self, condition: str, *values: object) -> None:
        self.parts.append(condition)
        self.values += values

    def include(self, other: "Conditions") -> None:
        self.parts += other.parts
        self.values += other.values

    def any_of(self, other: "Conditions") -> None:
        if other.parts:
            self.add(f"({' OR '.join(other.parts)})", *other.values)

    def equal(self, column: str, value: str | None) -> None:
        if value is not None:
            self.add(f"{column} = ?", value)

    def like(self, column: str, pattern: str | None) -> None:
        """For addresses, with `*` wild. An international domain may be written in either of its forms."""
        if pattern is not None:
            self._matching(column, [one.split("*") for one in {pattern, with_a_labels(pattern)}])

    def containing(self, column: str, text: str | None) -> None:
        if text is not None:
            self._matching(column, [["", text, ""]])

    def in_domain(self, column: str, domain: str | None) -> None:
        if domain is not None:  # A lane's key starts with the domain and a space.
            self.add(f"{column} >= ? AND {column} < ?", f"{domain} ", f"{domain}!")

    def _matching(self, column: str, patterns: Sequence[Sequence[str]]) -> None:
        """A pattern is its pieces of plain text, between which anything may come."""
        spellings = {
            tuple(unicodedata.normalize(form, piece) for piece in pieces)
            for pieces in patterns
            for form in ("NFC", "NFD")
        }
        either = Conditions(self._db)
        for pieces in sorted(spellings):
            if not all(map(str.isascii, pieces)):  # SQL's `lower` knows only ASCII.
                either.add(*self._db.matching(column, [[*map(_cases_of, piece)] for piece in pieces]))
            elif len(pieces) > 1:
                either.add(f"lower({column}) LIKE lower(?) ESCAPE '!'", "%".join(map(_escaped, pieces)))
            else:  # The length spares most rows the change of case, which is the slow part.
                either.add(f"length({column}) = ? AND lower({column}) = lower(?)", len(pieces[0]), pieces[0])
        self.any_of(either)


def _escaped(text: str) -> str:
    return text.replace("!", "!!").replace("%", "!%").replace("_", "!_")


def _cases_of(character: str) -> str:
    cases = {character, character.lower(), character.upper(), character.upper().lower()}
    return "".join(sorted(one for one in cases if len(one) == 1))
