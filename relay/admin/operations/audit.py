"""The audit log: each change that an operation makes, with who asked for it."""

from collections.abc import Callable
from typing import Any, Final

import msgspec

from relay.admin.operations.caller import Caller
from relay.admin.operations.catalog import AnyOperation
from relay.admin.operations.decoding import fields_of
from relay.admin.operations.problems import parsed
from relay.admin.operations.requests import Form, ListAudit, Request
from relay.admin.operations.results import Audit, AuditEntry
from relay.clock import Clock
from relay.config.render import public_url
from relay.config.settings import Settings
from relay.core.ids import parse_queue_id, queue_id
from relay.core.units import format_time
from relay.log import log
from relay.store.change import Change, Note
from relay.store.store import Store

_KIND: Final = "audit"
_MOST_ITEMS: Final = 20
_LONGEST_TEXT: Final = 500


class AuditLog:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, store: Store) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._last: tuple[AnyOperation, Caller] | None = None

    def begin(self, operation: AnyOperation, request: Request, caller: Caller) -> AuditEntry | None:
        """The entry goes to the store ahead of the change, so a crash cannot leave a change without one."""
        if operation.method == "GET" or not operation.audited or getattr(request, "dry_run", False):
            return None
        last, self._last = self._last, (operation, caller)
        if hasattr(request, "wait") and last == self._last:  # It only goes on waiting, as `relay drain` does.
            return None
        now = self._clock.now()
        entry = AuditEntry(
            id=queue_id(self._store.ids.take(1, now)),
            time=format_time(now),
            by=f"user {caller.user}" if caller.user else caller.role,
            via=caller.via,
            client=caller.address,
            operation=operation.name,
            request=_without_secrets(request),
        )
        self._write(entry)
        return entry

    def end(self, entry: AuditEntry, status: int) -> None:
        entry.status = int(status)
        self._write(entry)
        log.info(
            "audit", operation=entry.operation, by=entry.by, via=entry.via, client=entry.client,
            request=msgspec.json.encode(entry.request).decode(), status=entry.status,
        )  # fmt: skip

    async def page(self, request: ListAudit) -> Audit:
        await self._store.writer.commit(Change())  # The latest entries may still be on their way.
        before = request.cursor and queue_id(parsed(parse_queue_id, request.cursor, "cursor"))
        as_in_json = msgspec.json.encode(request.search).decode()[1:-1]
        found = await self._store.notes_page(_KIND, before, as_in_json, request.limit + 1)
        entries = [msgspec.json.decode(text, type=AuditEntry) for text in found[: request.limit]]
        return Audit(entries, entries[-1].id if len(found) > request.limit else None)

    def _write(self, entry: AuditEntry) -> None:
        """Nothing waits for it, so a full disk does not keep an operator from draining the queue."""
        expires = self._clock.now() + self._settings().retention.audit
        note = Note(_KIND, entry.id, msgspec.json.encode(entry).decode(), expires)
        self._store.writer.record(Change(notes=[note]))
        self._store.writer.hurry()


def _without_secrets(request: Request) -> dict[str, Any]:
    """The fields that were given, with long ones cut short."""
    shown: dict[str, Any] = {}
    for field in fields_of(type(request)):
        value = getattr(request, field.name)
        if value in (None, "", (), 0):
            continue
        if field.form in (Form.SECRET, Form.TEXT, Form.BASE64):
            value = "(hidden)"
        elif field.name == "url":
            value = public_url(value)
        elif isinstance(value, list | tuple) and len(value) > _MOST_ITEMS:
            value = [*value[:_MOST_ITEMS], f"and {len(value) - _MOST_ITEMS} more"]
        shown[field.key] = value[:_LONGEST_TEXT] if isinstance(value, str) else msgspec.to_builtins(value)
    return shown
