"""Who the users are and which domains are theirs: the settings file and the store's records, in memory."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import msgspec

from relay.config.settings import Settings, User
from relay.config.tables import read_table
from relay.config.values import MailPatterns, PatternIndex
from relay.core.ids import first_id_at
from relay.store.change import Change, StoredRecord
from relay.store.records import former
from relay.store.store import Store
from relay.users.records import (
    KINDS,
    Account,
    Domain,
    Record,
    Removal,
    Suspension,
    UserWebhook,
    from_stored,
    to_stored,
)

_PAGE: Final = 500
_NO_DOMAINS: Final = MailPatterns()

# Reads the directory and gives what is to be written. It may add events and notes to the change, or raise.
Decision = Callable[[Change], Sequence[Record | Removal]]


def with_parents(domain: str) -> Iterator[str]:
    while domain:
        yield domain
        domain = domain.partition(".")[2]


class Directory:
    """Reading it never waits. A user in the settings file hides a stored one of the same name."""

    def __init__(self, settings: Callable[[], Settings], store: Store) -> None:
        self._settings, self._store = settings, store
        self.accounts: dict[str, Account] = {}
        self.suspensions: dict[str, Suspension] = {}
        self.webhooks: dict[str, UserWebhook] = {}
        self.domains: dict[str, Domain] = {}
        self.removed: set[Removal] = set()  # Users and domains that once were here.
        self._damaged: set[str] = set()  # Users among those whose record is there, but cannot be read.
        self.version = 0  # Of the last record that was read. Zero while the store has never had one.
        self.observers: list[Callable[[Sequence[Record | Removal]], object]] = []
        self._tables: dict[type[Record], dict[str, Any]] = {
            Account: self.accounts, Suspension: self.suspensions, UserWebhook: self.webhooks,
            Domain: self.domains,
        }  # fmt: skip
        self._by_token: dict[bytes, str] = {}
        self._users: dict[str, User] = {}  # Made at first use, since most users are idle.
        self._turn = asyncio.Lock()

    # Users.

    def user(self, name: str) -> User | None:
        user = self._settings().users.get(name) or self._users.get(name)
        if user is None and (account := self.accounts.get(name)):
            user = read_table(User, account.settings, Path())
            domains = user.sender_domains or _NO_DOMAINS
            user = self._users[name] = msgspec.structs.replace(user, sender_domains=domains)
        return user

    def names(self) -> set[str]:
        return {*self._settings().users, *self.accounts}

    def account(self, name: str) -> Account | None:
        return None if name in self._settings().users else self.accounts.get(name)

    def identity(self, name: str) -> str:
        """What a user's quotas and keys are counted under. A later user of the same name has another."""
        account = self.account(name)
        return f"{name} {account.id}" if account else name

    def was_removed(self, name: str) -> bool:
        return Removal(Account, name) in self.removed and name not in self._damaged

    def name_in_history(self, name: str, message: int) -> str:
        """Whose a forgotten message is now, given the name of the user that sent it."""
        account = self.account(name)
        is_earlier = account and account.is_remade and message < first_id_at(account.created)
        return former(name) if is_earlier else name

    @property
    def has_tokens(self) -> bool:
        return bool(self._by_token)

    def holder_of(self, digest: bytes) -> str:
        """The user whose token has this digest, or nothing."""
        name = self._by_token.get(digest, "")
        return "" if name in self._settings().users else name

    # Domains.

    def domain_over(self, name: str) -> Domain | None:
        """The registered domain of this name, or else its nearest registered parent."""
        domains = self.domains
        while domains and name:
            if domain := domains.get(name):
                return domain
            name = name.partition(".")[2]
        return None

    def is_anothers(self, domain: str, name: str) -> bool:
        over = self.domain_over(domain)
        return over is not None and over.user not in ("", name)

    def may_send_as(self, name: str, domain: str) -> bool:
        """A domain that is registered to a user is that user's alone, with all its subdomains."""
        if (own := self.domains.get(domain)) and own.user == name:
            return True
        user = self.user(name)
        return user is not None and user.may_send_as(domain) and not self.is_anothers(domain, name)

    def users_listing(self, domain: str) -> set[str]:
        """Those whose `sender_domains` have it by name, and not only by a wildcard."""
        return {name for name, patterns in self._sender_domains().items() if domain in patterns}

    def unshared_domains(self, name: str, domains: Iterable[str]) -> list[str]:
        """Those of the domains that are this user's, and are not shared with another."""
        user, registered, listed = self.user(name), [], []
        for domain in domains:
            if (over := self.domain_over(domain)) and over.user:
                if over.user == name:
                    registered.append(domain)
            elif user and user.sender_domains and domain in user.sender_domains:
                listed.append(domain)
        lists = self._sender_domains() if listed else {}
        others = PatternIndex(one for other, patterns in lists.items() if other != name for one in patterns)
        return registered + [domain for domain in listed if others.first_match(domain) is None]

    def _sender_domains(self) -> dict[str, Sequence[str]]:
        lists = {name: one.settings.get("sender_domains", ()) for name, one in self.accounts.items()}
        for name, user in self._settings().users.items():
            lists[name] = user.sender_domains.patterns if user.sender_domains else ()
        return lists

    # Keeping up with the store.

    def current(self, record: Record) -> Record | None:
        """The record that now stands in this one's place."""
        return self._tables[type(record)].get(record.name)

    async def catch_up(self) -> None:
        """Raises StoreError."""
        while page := await self._store.records_after(self.version, _PAGE):
            self._take(page)

    async def change(self, decide: Decision) -> None:
        """Returns once the change is on disk and in force. Raises StoreError, or whatever `decide` does.

        The store takes it only if no other relay has changed a record meanwhile. If one has, it is decided
        anew.
        """
        async with self._turn:
            while True:
                await self.catch_up()
                change = Change()
                decided = enumerate(decide(change), self.version + 1)
                change.records = [to_stored(version, one) for version, one in decided]
                if change.records:
                    await self._store.writer.commit(change, lambda done: self._take(done.records))
                if not change.left_out:
                    return

    def _take(self, page: Sequence[StoredRecord]) -> None:
        unread = [one for one in page if one.version > self.version and one.kind in KINDS]
        news = [from_stored(one) for one in unread]
        self.version = max([self.version, *(one.version for one in page)])
        for stored, one in zip(unread, news, strict=True):
            kind = KINDS[stored.kind]
            if kind is Account and stored.value and isinstance(one, Removal):
                self._damaged.add(one.name)
            elif kind is Account:
                self._damaged.discard(one.name)
            old = self._tables[kind].pop(one.name, None)
            if isinstance(old, Account):
                self._users.pop(one.name, None)
                for token in old.tokens:
                    self._by_token.pop(token.digest, None)
            if isinstance(one, Removal):
                self.removed.add(one)
            else:
                self.removed.discard(Removal(kind, one.name))
                self._tables[kind][one.name] = one
            if isinstance(one, Account):
                self._by_token.update((token.digest, one.name) for token in one.tokens)
        for observer in self.observers if news else ():
            observer(news)
