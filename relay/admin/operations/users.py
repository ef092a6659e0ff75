"""Making, changing and removing users, with their tokens and webhooks."""

import re
import secrets
from base64 import b64encode
from collections.abc import Callable, Sequence
from heapq import nsmallest
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from relay.admin.operations import requests as asks
from relay.admin.operations import results as gives
from relay.admin.operations.problems import Problem, invalid, parsed
from relay.admin.operations.queue_changes import QueueChanges
from relay.admin.operations.store_key import sealer_for_new_secret
from relay.clock import Clock
from relay.config.checks import check_url, check_user
from relay.config.errors import SettingsError
from relay.config.render import plain, public_url
from relay.config.settings import Settings, User
from relay.config.tables import read_table
from relay.core.pacing.rates import Allowance
from relay.core.replies.reply import clean_text
from relay.core.units import format_time
from relay.events.endpoints import signing_key
from relay.events.webhooks import Webhooks
from relay.store.change import Change
from relay.store.store import Store
from relay.users.records import Account, Domain, Record, Removal, Suspension, Token, UserWebhook, digest_of
from relay.users.users import Users

_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,127}")
_MOST_TOKENS: Final = 100


def unknown_user(name: str) -> Problem:
    return Problem(HTTPStatus.NOT_FOUND, f"there is no user {name[:128]!r}")


class UserOperations:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        users: Users,
        changes: QueueChanges,
        webhooks: Webhooks,
    ) -> None:
        self._settings, self._clock, self._store, self._users = settings, clock, store, users
        self._directory, self._changes, self._webhooks = users.directory, changes, webhooks

    async def page(self, request: asks.ListUsers) -> gives.Users:
        directory, text = self._directory, request.search.lower()
        names = [
            name
            for name in directory.names()
            if text in name.lower() and (name in directory.suspensions or not request.suspended)
        ]
        page = nsmallest(request.limit + 1, (name for name in names if name > request.cursor))
        cursor = page[-2] if len(page) > request.limit else None
        return gives.Users(await self._shown(page[: request.limit]), len(names), cursor)

    async def show(self, request: asks.ShowUser) -> gives.User:
        if request.user not in (None, request.name):
            raise Problem(HTTPStatus.FORBIDDEN, "a user's token shows only that user")
        return await self._one(request.name)

    async def put(self, request: asks.PutUser) -> gives.User:
        name, directory = request.name, self._directory
        self._refuse_if_in_file(name)
        if not _NAME.fullmatch(name):
            raise invalid(
                "name: give 1 to 128 letters, digits and . _ @ + -, starting with a letter or digit"
            )
        settings = self._checked_settings(request)

        def decide(_: Change) -> list[Account]:
            for pattern in settings.get("sender_domains", ()):
                if directory.is_anothers(pattern, name):
                    raise Problem(HTTPStatus.CONFLICT, f"sender_domains: {pattern} is another user's domain")
            if account := directory.accounts.get(name):
                return [replace(account, settings=settings)]
            # Routes and rules ignore case in names, so two that differ only in that would share them.
            if twin := next((one for one in directory.names() if one.lower() == name.lower()), None):
                raise Problem(HTTPStatus.CONFLICT, f"name: it differs from the user {twin} only in case")
            new = Account(name=name, id=secrets.token_hex(6), created=self._clock.now(), settings=settings)
            return [replace(new, is_remade=directory.was_removed(name))]

        await self._set_history_aside(name)
        await directory.change(decide)
        return await self._one(name)

    async def remove(self, request: asks.NameUser) -> gives.UserRemoved:
        """Once the record is gone the user's mail waits, so none goes before it is cancelled."""
        name, directory, domains = request.name, self._directory, list[str]()

        def decide(_: Change) -> list[Removal]:
            self._account(name)
            domains[:] = sorted(one.name for one in directory.domains.values() if one.user == name)
            kinds: list[type[Record]] = [Account, Suspension, UserWebhook]
            return [*(Removal(kind, name) for kind in kinds), *(Removal(Domain, one) for one in domains)]

        await directory.change(decide)
        return gives.UserRemoved(name, domains, await self._cancel_mail(name))

    async def suspend(self, request: asks.SuspendUser) -> gives.User:
        await self._users.suspensions.suspend(request.name, clean_text(request.reason).removesuffix("."))
        return await self._one(request.name)

    async def resume(self, request: asks.NameUser) -> gives.User:
        await self._users.suspensions.resume(request.name)
        return await self._one(request.name)

    async def add_token(self, request: asks.AddToken) -> gives.NewToken:
        secret = f"relay_{secrets.token_urlsafe(32)}"  # The prefix lets a scanner for leaked secrets know it.
        label = clean_text(request.label)
        token = Token(secrets.token_hex(6), digest_of(secret.encode()), self._clock.now(), label)

        def decide(_: Change) -> list[Account]:
            account = self._account(request.name)
            if len(account.tokens) >= _MOST_TOKENS:
                raise Problem(HTTPStatus.CONFLICT, f"a user has {_MOST_TOKENS} tokens at most; remove one")
            return [replace(account, tokens=(*account.tokens, token))]

        await self._directory.change(decide)
        return gives.NewToken(token.id, secret)

    async def remove_token(self, request: asks.RemoveToken) -> gives.User:
        def decide(_: Change) -> list[Account]:
            account = self._account(request.name)
            others = tuple(token for token in account.tokens if token.id != request.id)
            if others == account.tokens:
                raise Problem(HTTPStatus.NOT_FOUND, f"{request.name} has no token with that id")
            return [replace(account, tokens=others)]

        await self._directory.change(decide)
        return await self._one(request.name)

    async def put_webhook(self, request: asks.PutWebhook) -> gives.NewWebhook:
        """A webhook that is changed keeps its place in the log, and its secret unless given another."""
        name, sealer = request.name, sealer_for_new_secret(self._users, self._store)
        try:
            check_url(request.url, "url")
        except SettingsError as error:
            raise invalid(str(error)) from None
        secret = request.secret or f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"
        parsed(signing_key, secret, "secret")
        sealed, latest = sealer.seal(name, secret.encode()), await self._store.latest_event_id()

        def decide(_: Change) -> list[UserWebhook]:
            if not self._directory.user(name):
                raise unknown_user(name)
            hook = UserWebhook(
                name=name, url=request.url, sealed_secret=sealed, after=latest, events=request.events
            )
            if old := self._directory.webhooks.get(name):
                kept = sealed if request.secret else old.sealed_secret
                hook = replace(hook, after=old.after, sealed_secret=kept)
            return [hook]

        await self._directory.change(decide)
        is_new = self._directory.webhooks[name].sealed_secret == sealed
        return gives.NewWebhook(public_url(request.url), list(request.events), secret if is_new else None)

    async def remove_webhook(self, request: asks.NameUser) -> gives.User:
        def decide(_: Change) -> list[Removal]:
            if request.name not in self._directory.webhooks:
                raise Problem(HTTPStatus.NOT_FOUND, f"{request.name[:128]!r} has no webhook")
            return [Removal(UserWebhook, request.name)]

        await self._directory.change(decide)
        return await self._one(request.name)

    def _refuse_if_in_file(self, name: str) -> None:
        if name in self._settings().users:
            raise Problem(HTTPStatus.CONFLICT, f"the user {name} is in the settings file; change it there")

    def _account(self, name: str) -> Account:
        self._refuse_if_in_file(name)
        if name not in self._directory.accounts:
            raise unknown_user(name)
        return self._directory.accounts[name]

    def _checked_settings(self, request: asks.PutUser) -> dict[str, Any]:
        """They are read just as the settings file's are."""
        given = msgspec.json.decode(msgspec.json.encode(request))
        del given["name"]
        try:
            user = read_table(User, {key: value for key, value in given.items() if value}, Path())
            check_user(user, "", self._settings())
        except SettingsError as error:
            raise invalid(str(error)) from None
        return {key: value for key, value in plain(user).items() if value}

    async def _cancel_mail(self, name: str) -> int:
        return (await self._changes.change("cancel", asks.ChangeQueue(user=name))).matched

    async def _set_history_aside(self, name: str) -> None:
        """A new user must neither see nor send the mail of a removed one that had its name."""
        newest = await self._store.highest_id()
        await self._directory.catch_up()
        if self._directory.was_removed(name):
            await self._cancel_mail(name)  # A crash may have cut the removal short.
            await self._store.rename_in_history(name, newest)

    async def _one(self, name: str) -> gives.User:
        for user in await self._shown([name]) if self._directory.user(name) else ():
            return user
        raise unknown_user(name)

    async def _shown(self, names: Sequence[str]) -> list[gives.User]:
        directory, now = self._directory, self._clock.now()
        used = await self._store.quotas_used([directory.identity(name) for name in names])
        errors = await self._webhooks.of_users.errors()
        domains: dict[str, list[str]] = {name: [] for name in names}
        for domain in directory.domains.values():
            domains.get(domain.user, []).append(domain.name)
        shown = []
        for name in names:
            if (user := directory.user(name)) is None:
                continue
            account, own = directory.account(name), used.get(directory.identity(name), {})
            stop, hook = directory.suspensions.get(name), directory.webhooks.get(name)
            allowances = [Allowance(rate, own.get(rate.period)) for rate in user.rate if rate.is_quota]
            shown.append(gives.User(
                name=name,
                in_file=account is None,
                created=format_time(account.created) if account else None,
                domains=sorted(domains[name]),
                sender_domains=None if user.sender_domains is None else user.sender_domains.written(),
                mail_class=user.mail_class,
                classes=list(user.classes),
                rate=[str(rate) for rate in user.rate],
                quotas=[gives.Quota(str(one.rate), one.rate.count - one.room(now)) for one in allowances],
                suspend_at=plain(user.suspend_at),
                suspended=stop is not None,
                suspension=gives.Suspension(format_time(stop.since), stop.reason) if stop else None,
                tokens=[
                    gives.Token(one.id, one.label, format_time(one.created))
                    for one in (account.tokens if account else ())
                ],
                webhook=_shown_webhook(hook, errors.get(name, "")) if hook else None,
            ))  # fmt: skip
        return shown


def _shown_webhook(hook: UserWebhook, error: str) -> gives.Webhook:
    return gives.Webhook(public_url(hook.url), list(hook.events), error)
