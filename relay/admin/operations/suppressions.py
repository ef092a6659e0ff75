"""The suppression list, as an admin sees and changes it."""

import asyncio
import base64
from collections.abc import Callable
from http import HTTPStatus
from typing import Final

import msgspec

from relay.admin.operations.problems import Problem, invalid, parsed
from relay.admin.operations.requests import (
    AddSuppressions,
    ImportSuppressions,
    ListSuppressions,
    NewSuppression,
    RemoveSuppression,
)
from relay.admin.operations.results import Count, Imported, Suppression, Suppressions, time_or_none
from relay.admin.operations.sheets import read_batches
from relay.admin.operations.times import parse_end
from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import parse_address, parse_domain, without_name
from relay.core.model import NEVER
from relay.core.replies.reply import clean_text
from relay.core.suppression.rules import Suppressed, parse_listed
from relay.core.units import format_time, parse_time
from relay.log import log
from relay.store.store import Store
from relay.users.directory import Directory

_MOST_BAD_LINES: Final = 10_000


class SuppressionOperations:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, directory: Directory
    ) -> None:
        self._settings, self._clock, self._store, self._directory = settings, clock, store, directory

    async def list(self, request: ListSuppressions) -> Suppressions:
        after = parsed(_read_cursor, request.cursor, "cursor") if request.cursor else ()
        now = self._clock.now()
        own = None
        if (user := request.user) is not None:
            own = self._directory.unshared_domains(user, await self._store.suppressed_senders())
        found = await self._store.suppressions_page(
            now, after, request.limit + 1, without_name(request.search), own
        )
        page = [
            Suppression(
                e.address,
                e.reason.value,
                time_or_none(e.expires),
                time_or_none(e.created),
                e.sender_domain,
                e.detail,
            )
            for e in found[: request.limit]
        ]
        cursor = _cursor_after(page[-1]) if len(found) > request.limit else None
        return Suppressions(page, cursor, self._settings().suppression.enabled, format_time(now))

    def _require_enabled(self) -> None:
        if not self._settings().suppression.enabled:
            raise Problem(HTTPStatus.CONFLICT, "suppression.enabled is false, so an entry would stop nothing")

    async def add(self, request: AddSuppressions) -> Count:
        self._require_enabled()
        now = self._clock.now()
        entries = [_entry(given, now) for given in request.entries]
        added = await self._store.suppress(entries)
        log.info(
            "operator.suppress", count=len(entries), address=entries[0].address if len(entries) == 1 else ""
        )
        return Count(
            len(entries), added.listed_for_longer, added.already_listed, time_or_none(entries[0].expires)
        )

    async def remove(self, request: RemoveSuppression) -> Count:
        address = parsed(parse_address, request.address.strip(), "address").lower()
        store, now = self._store, self._clock.now()
        reason, sender = request.reason and request.reason.value, request.sender_domain
        sender = sender and parsed(parse_domain, sender, "sender_domain").lower()
        removed = await store.unsuppress(address, now, reason, sender)
        left = [entry for entry in await store.suppressed([address]) if entry.expires > now]
        domain = next((entry.address for entry in left if entry.address != address), "")
        reasons = sorted({entry.reason.value for entry in left if entry.address == address})
        if not removed:
            why = f"has no entry of its own; it is listed as {domain}" if domain else "is not suppressed"
            why = f"has no such entry; it is listed for {', '.join(reasons)}" if reasons else why
            raise Problem(HTTPStatus.NOT_FOUND, f"{address} {why}")
        log.info("operator.unsuppress", address=address, reason=reason)
        return Count(removed, still_listed_as=domain, still_listed_for=reasons)

    async def import_csv(self, request: ImportSuppressions) -> Imported:
        self._require_enabled()
        now, done = self._clock.now(), Imported(0, [])
        data = request.csv.encode() if isinstance(request.csv, str) else request.csv
        batches = read_batches(data, now, request.reason)
        while batch := await asyncio.to_thread(next, batches, None):
            entries, bad_lines = batch
            done.bad_lines += bad_lines[: _MOST_BAD_LINES - len(done.bad_lines)]
            done.left_out += len(bad_lines)
            if entries:
                added = await self._store.suppress([_entry(given, now) for given in entries])
                done.imported += len(entries) - added.already_listed
                done.already_listed += added.already_listed
        log.info("operator.suppress", count=done.imported, address="")
        return done


def _entry(given: NewSuppression, now: float) -> Suppressed:
    try:
        address = parse_listed(given.address.strip())
    except ValueError as error:
        raise invalid(f"address: {given.address[:80]!r}: {error}") from None
    expires = (
        NEVER
        if given.expires is None
        else parsed(lambda text: parse_end(text, now), given.expires, "expires")
    )
    created = now if given.created is None else min(now, parsed(parse_time, given.created, "created"))
    domain = given.sender_domain and parsed(parse_domain, given.sender_domain, "sender_domain").lower()
    return Suppressed(address, given.reason, domain, expires, created, 0, clean_text(given.detail))


def _cursor_after(entry: Suppression) -> str:
    key = msgspec.json.encode([entry.address, entry.reason, entry.sender_domain])
    return base64.urlsafe_b64encode(key).decode().rstrip("=")


def _read_cursor(text: str) -> tuple[str, str, str]:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=tuple[str, str, str])
    except (ValueError, msgspec.DecodeError):
        raise ValueError("give the one from the previous answer, as it is") from None
