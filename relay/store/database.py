"""What the store's SQL needs from an engine. The SQL is written once, against this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeVar, cast

import msgspec

T = TypeVar("T")


class StoreError(Exception):
    """The store cannot do its work just now, or cannot be opened. The text says why."""


class MissingBody(StoreError):
    """The trouble is with one message, not with the store."""


class CommitInDoubt(StoreError):
    """The answer to a commit was lost. Run `was_made` on the same session, before its next transaction."""

    def __init__(self, text: str, was_made: Callable[["Database"], bool], result: object) -> None:
        super().__init__(text)
        self.was_made, self.result = was_made, result


class Columns:
    """Column names with their types, from a declaration such as "id int, name text"."""

    def __init__(self, declaration: str) -> None:
        pairs = [column.split() for column in declaration.split(",")]
        self.names = [name for name, _ in pairs]
        self.types = [kind for _, kind in pairs]
        self.listed = ", ".join(self.names)


@lru_cache(maxsize=64)
def _decoder(row_type: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(list[row_type], strict=False)


@lru_cache(maxsize=64)
def _insertion(table: str, columns: Columns, conflict: str) -> str:
    return f"INSERT INTO {table} ({columns.listed}) {{values}} {conflict}"


class Database(ABC):
    """One connection, used only on its own thread. Parameters are written as `?`.

    That thread must win the interpreter lock back after each statement and each fetched row, which is
    slow beside a busy event loop. So rows go in many to a statement, and come out as one JSON value.
    """

    types: ClassVar[dict[str, str]]  # The engine's words for the schema's column types.
    shared: ClassVar[bool]  # Other relays write to it too.

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """The rows that it gives, if any."""

    @abstractmethod
    def with_rows(self, sql: str, columns: Columns, rows: Sequence[Sequence[object]]) -> int:
        """Run a statement in which `{rows}` stands for a SELECT that gives these rows, and count its changes.

        Later in it, a column and `{in_rows}` say that the column is among their ids, for the planner's sake.
        An UPDATE must join them as `FROM ({rows}) AS new`. A plain INSERT has `{values}` in their place.
        """

    @abstractmethod
    def among(self, column: str, values: Iterable[int] | Iterable[str]) -> tuple[str, object]:
        """A condition that the column has one of the values, and its one parameter."""

    @abstractmethod
    def matching(self, column: str, pieces: Sequence[Sequence[str]]) -> tuple[str, object]:
        """A condition that the column is these pieces with anything between them, and its one parameter.

        For each of its characters, a piece has the characters that may stand there.
        """

    @abstractmethod
    def json_text(self, column: str, key: str) -> str:
        """An expression for a field of the column's JSON object. It is NULL if the column is empty."""

    @abstractmethod
    def joined(self, value: str, separator: str) -> str:
        """An aggregate that joins a group's values as text, leaving out NULLs."""

    @abstractmethod
    def _as_json(self, columns: str, query: str) -> str:
        """A query for one JSON array that holds each of this query's rows as an array."""

    @abstractmethod
    def transact(self, work: Callable[["Database"], T]) -> T:
        """Commit all that the work does, synced, or none of it."""

    @abstractmethod
    def take_turns(self, name: str) -> None:
        """Wait for other relays' transactions that did the same, and hold them off until this one ends."""

    def value(self, sql: str, parameters: Sequence[object] = ()) -> Any:
        rows = self.execute(sql, parameters)
        return rows[0][0] if rows else None

    def select(
        self, row_type: type[T], columns: Sequence[str], rest: str, parameters: Sequence[object] = ()
    ) -> list[T]:
        """SELECT `columns` FROM `rest`, each row read as a tuple or an array-like struct."""
        rows: list[T] = _decoder(cast(Any, row_type)).decode(
            self.value(self._aggregate(columns, rest), parameters) or "[]"
        )
        return rows

    def insert(
        self, table: str, columns: Columns, rows: Sequence[Sequence[object]], conflict: str = ""
    ) -> None:
        if rows:
            self.with_rows(_insertion(table, columns, conflict), columns, rows)

    def _aggregate(self, columns: Sequence[str], rest: str) -> str:
        named = [f"{column} AS c{n}" for n, column in enumerate(columns)]
        listed = ", ".join(f"c{n}" for n in range(len(named)))
        return self._as_json(listed, f"SELECT {', '.join(named)} FROM {rest}")


class Session(ABC):
    """A `Database` and its thread."""

    @abstractmethod
    async def run(self, work: Callable[[Database], T]) -> T:
        """One hop to the thread. Cancelling does not stop the work. Engine faults become StoreError."""

    async def transact(self, work: Callable[[Database], T], *, brief: bool = False, alone: bool = False) -> T:
        """Hints: `brief` work takes a few milliseconds; if it is `alone`, only one client is busy."""
        return await self.run(lambda db: db.transact(work))

    @property
    def silent_for(self) -> float:
        """The seconds for which a server has kept the current statement waiting."""
        return 0.0

    def abandon(self) -> None:  # noqa: B027
        """Stop waiting for a server, for good. Work that needs it fails."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
