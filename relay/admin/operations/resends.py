"""Queueing failed mail again as new messages. Each failed row is linked to its copy, so it is resent once."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus
from itertools import groupby
from typing import Final

from msgspec.structs import replace

from relay.admin.operations.problems import Problem
from relay.admin.operations.results import Changed, Resent, Skipped
from relay.clock import Clock
from relay.core.address import domain_of
from relay.core.ids import queue_id
from relay.core.keys import LaneKey
from relay.core.model import Recipient, State
from relay.core.refused import Refused
from relay.core.suppression.rules import first_stop, why_suppressed
from relay.intake.admission import Admission
from relay.intake.envelope import Client
from relay.log import log
from relay.queue.arrivals import Addressee, Arrivals
from relay.queue.suppressions import Suppressions
from relay.scheduler.scheduler import Scheduler
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.store import Store

_AT_ONCE: Final = 32  # Messages, whose bodies are then in memory.


class Resends:
    def __init__(
        self,
        clock: Clock,
        store: Store,
        arrivals: Arrivals,
        suppressions: Suppressions,
        admission: Admission,
        scheduler: Scheduler,
    ) -> None:
        self._clock, self._store, self._arrivals, self._suppressions = clock, store, arrivals, suppressions
        self._admission, self._scheduler = admission, scheduler

    async def resend(
        self, ids: Sequence[int], done: Changed, *, again: bool, up_to: int, by_user: bool
    ) -> None:
        """With `again`, rows that have a copy are resent too, unless a copy is newer than the id `up_to`.

        What a user resends must pass the checks of its new mail.
        """
        rows = {}
        for row in await self._store.rows_by_id(ids):
            if row.resent_as and not (again and row.resent_as <= up_to):
                done.skipped.append(_skipped(row, f"it has just been resent as {queue_id(row.resent_as)}"))
            elif latest := await self._latest(row, done):
                rows[latest.id] = latest
        messages = [
            list(own) for _, own in groupby(map(rows.__getitem__, sorted(rows)), lambda row: row.message.id)
        ]
        for start in range(0, len(messages), _AT_ONCE):
            self._check_room(done)
            await asyncio.gather(
                *(self._resend(own, done, by_user) for own in messages[start : start + _AT_ONCE])
            )

    async def _latest(self, row: Recipient, done: Changed) -> Recipient | None:
        """A row and its failed copies count once, so the last of them stands for all."""
        while row.resent_as:
            copies = await self._store.rows_of_message(row.resent_as)
            copy = next((one for one in copies if one.address == row.address), None)
            if copy and not copy.finished:
                done.skipped.append(
                    _skipped(row, f"its copy {queue_id(row.resent_as)} is still {copy.state}")
                )
                return None
            if copy is None or copy.state is not State.FAILED:
                break
            row = copy
        return row

    def _check_room(self, done: Changed) -> None:
        if self._admission.draining or not self._admission.has_room():
            why = "draining" if self._admission.draining else "short of disk space"
            so_far = f"; {done.changed} recipients were resent before that" if done.changed else ""
            raise Problem(
                HTTPStatus.SERVICE_UNAVAILABLE, f"the relay is {why}, and takes no new mail{so_far}"
            )

    async def _resend(self, failed: list[Recipient], done: Changed, by_user: bool) -> None:
        permissions, store, old = self._admission.permissions, self._store, failed[0].message
        rows = await self._unsuppressed(failed, done)
        if not rows:
            return
        try:
            if by_user:
                permissions.check(Client("", True, old.user), old.sender, old.mail_class)
            charge = permissions.count_message(old.user) if by_user else None
            content = await store.files.copy(await store.content(old.id))
        except (StoreError, OSError, Refused) as error:
            done.skipped += [_skipped(row, str(error)) for row in rows]
            return
        lifetime = old.expires - max(old.created, old.options.send_at)
        options = replace(old.options, send_at=0.0) if old.options.send_at else old.options
        new = replace(
            self._arrivals.message(old.sender, len(rows), old.mail_class, options, lifetime),
            message_id=old.message_id, subject=old.subject, client=old.client, user=old.user, tag=old.tag,
        )  # fmt: skip
        addressees = [Addressee(row.address, row.notify, row.orcpt, row.alias) for row in rows]
        arrival = self._arrivals.arrival(new, content, addressees, LaneKey.parse(rows[0].lane).author)
        try:
            await self._scheduler.accept(change := Change([arrival], copy_of=rows, charge=charge))
            if charge:
                permissions.check_charge(old.user, charge)
        except StoreError:
            store.files.discard(content)
            raise
        except Refused as refusal:
            store.files.discard(content)
            done.skipped += [_skipped(row, refusal.text) for row in rows]
            return
        if change.duplicate_of:  # Another request was quicker, though perhaps only for some of the rows.
            store.files.discard(content)
            await self.resend([row.id for row in rows], done, again=False, up_to=0, by_user=by_user)
            return
        log.info("resent", queue_id=queue_id(new.id), original=queue_id(old.id), recipients=len(rows))
        done.changed += len(rows)
        done.resent.append(Resent(queue_id(new.id), queue_id(old.id), len(rows)))

    async def _unsuppressed(self, rows: list[Recipient], done: Changed) -> list[Recipient]:
        message, now, allowed = rows[0].message, self._clock.now(), []
        listed = (
            {}
            if message.options.is_report
            else await self._suppressions.entries_of(row.address for row in rows)
        )
        for row in rows:
            if entry := first_stop(
                listed.get(row.address, ()), now, domain_of(message.sender), message.mail_class
            ):
                done.skipped.append(_skipped(row, why_suppressed(entry)))
            else:
                allowed.append(row)
        return allowed


def _skipped(row: Recipient, why: str) -> Skipped:
    return Skipped(queue_id(row.message.id), row.address, why)
