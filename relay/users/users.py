"""Users and their domains as the rest of the relay sees them. Their parts are put together here."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, Literal, NamedTuple

from relay.caching import Recent
from relay.clock import Clock
from relay.config.checks import unknown_users
from relay.config.settings import Settings
from relay.core.keys import FOREIGN_AUTHOR, LaneKey
from relay.log import log
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.ownership import Topic
from relay.store.store import Store
from relay.users.directory import Directory, with_parents
from relay.users.keyring import Keyring
from relay.users.rates import UserRates
from relay.users.records import Account, Domain, Record, Suspension
from relay.users.sealing import UNSEALED, Sealer, resealed, secrets_of
from relay.users.suspensions import Suspensions
from relay.users.verifier import Verifier

_LOOK_EVERY: Final = 0.5  # For a key file that was mended, and for changes whose notice was lost.
_RESEALED_AT_ONCE: Final = 500
_MOST_REMEMBERED: Final = 2000


class Hindrance(NamedTuple):
    """Something about a sender that a person can mend. Its mail waits until then."""

    kind: Literal["user", "domain", "key"]
    name: str  # The user's or the domain's.
    why: str  # A sentence that its user may be shown.


def hindrance_of(suspension: Suspension) -> Hindrance:
    reason = f": {suspension.reason}" if suspension.reason else ""
    return Hindrance("user", suspension.name, f"The user {suspension.name} is suspended{reason}.")


class Users:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, store: Store) -> None:
        self._settings, self._store = settings, store
        self.directory = Directory(settings, store)
        self.keyring = Keyring(settings, clock, self.directory)
        self.rates = UserRates(self.directory)
        self.suspensions = Suspensions(clock, store, self.directory)
        self.verifier = Verifier(settings, clock, store, self.directory)
        self.observers: list[Callable[[], object]] = []  # Told whenever a hindrance may have ended.
        self.directory.observers.append(lambda _: self._tell())
        # Users and authors whose mail may go. The scheduler asks several times for each message.
        self._unhindered = Recent[tuple[str, str], None](_MOST_REMEMBERED)
        self._unopened: list[str] | None = None  # Finding them decrypts every key, and `status` asks often.
        self._told = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self.verifier.busy or self.suspensions.busy

    @property
    def may_hinder(self) -> bool:
        return bool(self.directory.version or self.keyring.files)

    async def load(self) -> None:
        """Keys from before `store.key` was set are encrypted now. Raises StoreError."""
        await self.directory.catch_up()
        if self.keyring.sealer.is_set and not self.keyring.sealer.fault:
            await self.reseal(UNSEALED)

    def start(self) -> None:
        self._store.ownership.listeners[Topic.RECORDS] = lambda _: self._told.set()
        self._task = asyncio.create_task(self._watch(), name="users")
        self.verifier.start()
        self._warn()

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        await self.verifier.stop()
        await self.suspensions.stop()

    def reconfigured(self) -> None:
        self.keyring.reconfigured()
        self._tell()
        self._warn()

    def hindrance(self, lane: LaneKey) -> Hindrance | None:
        """The answer depends only on the lane's user and author."""
        if not self.may_hinder or (sender := (lane.user, lane.author)) in self._unhindered:
            return None
        if not (lane.user or lane.sender_domain):  # A report, whose From field may be a stranger's.
            return None
        if (hindrance := self._find_hindrance(*sender)) is None:
            self._unhindered.put(sender, None)
        return hindrance

    def _find_hindrance(self, user: str, author: str) -> Hindrance | None:
        directory = self.directory
        if user:
            if suspension := directory.suspensions.get(user):
                return hindrance_of(suspension)
            if (Account, user) in directory.removed and not directory.user(user):
                return Hindrance("user", user, f"The user {user} has been removed.")
            if author != FOREIGN_AUTHOR and self._has_lost(user, author):
                return Hindrance("domain", author, f"The user {user} may no longer send as {author}.")
        source = self.keyring.source_for(author)
        if not isinstance(source, Domain):
            name = next((file.setting.domain for file in source if file.fault), "")
            fault = "its file is missing or damaged" if name else ""
        elif not source.verified:
            why = f"The domain {source.name} is not verified: its DKIM record is not published."
            return Hindrance("domain", source.name, why)
        else:
            name, fault = source.name, self.keyring.fault_of(source)
        return (
            Hindrance("key", str(name), f"The DKIM key of {name} cannot be used: {fault}.") if fault else None
        )

    def _has_lost(self, user: str, domain: str) -> bool:
        """Waiting mail outlives a change to the settings file, but not the loss of a registered domain."""
        directory = self.directory
        if not directory.version or directory.may_send_as(user, domain):
            return False
        if directory.account(user) or directory.is_anothers(domain, user):
            return True
        return any((Domain, name) in directory.removed for name in with_parents(domain))

    def return_host(self, author: str) -> str:
        """The domain's own host for return paths, once its record is published."""
        domain = self.directory.domain_over(author)
        return domain.return_path if domain and "return_path" in domain.published else ""

    def key_faults(self) -> list[str]:
        """For the operator, so these may name files."""
        sealer = self.keyring.sealer
        faults = [*(file.fault for file in self.keyring.files), sealer.fault]
        if self._unopened is None:
            self._unopened = self.sealed_by_another(sealer)
        if unopened := self._unopened:
            more = f" and {len(unopened) - 1:,} more" if len(unopened) > 1 else ""
            state = "does not decrypt" if sealer.is_set else "is not set, and is needed for"
            faults.append(f"store.key {state} the keys of {unopened[0]}{more}")
        return [fault for fault in faults if fault]

    def sealed_by_another(self, sealer: Sealer) -> list[str]:
        """The domains, and the users with webhooks, whose newest secret the sealer does not open."""
        return [one.name for one in self._with_secrets() if not sealer.opens(one.name, secrets_of(one)[-1])]

    async def reseal(self, old: Sealer) -> int:
        """Encrypt with `store.key` whatever `old` opens, and count the records. It is safe to repeat."""
        found = [
            one
            for one in self._with_secrets()
            if any(old.opens(one.name, sealed) for sealed in secrets_of(one))
        ]

        def decide(some: list[Record], _: Change) -> list[Record]:
            current = filter(None, map(self.directory.current, some))
            return [resealed(one, old, self.keyring.sealer) for one in current]

        for start in range(0, len(found), _RESEALED_AT_ONCE):
            await self.directory.change(partial(decide, found[start : start + _RESEALED_AT_ONCE]))
        return len(found)

    def _with_secrets(self) -> list[Record]:
        return [*self.directory.domains.values(), *self.directory.webhooks.values()]

    def _tell(self) -> None:
        self._unhindered.clear()
        self._unopened = None
        for observer in self.observers:
            observer()

    def _warn(self) -> None:
        for fault in self.key_faults():
            log.error("keys.unusable", error=fault, effect="the mail that needs them waits")
        for where, name in unknown_users(self._settings(), self.directory.names()):
            log.warning("users.unknown", user=name, setting=where, hint="there is no such user yet")

    async def _watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY):
                    await self._told.wait()
            self._told.clear()
            # The scheduler must hear both of a key file that has just broken and of one that was mended.
            if broken := [file for file in self.keyring.files if file.fault]:
                for file in broken:
                    file.if_usable()
                self._tell()
            try:
                if self._store.ownership.shared:
                    await self.directory.catch_up()
            except StoreError:
                pass  # The cluster's lease tells of a database that is away.
            except Exception as error:
                log.bug("users.not_read", error)
