"""Registering domains, with their DKIM keys and the DNS records that they need."""

import asyncio
import secrets
import time
from collections.abc import Callable
from heapq import nsmallest
from http import HTTPStatus
from typing import Final

from msgspec.structs import replace

from relay.admin.operations import requests as asks
from relay.admin.operations import results as gives
from relay.admin.operations.problems import Problem, invalid, parsed
from relay.admin.operations.store_key import sealer_for_new_secret
from relay.clock import Clock
from relay.config import values
from relay.config.settings import Settings
from relay.core.units import format_time
from relay.delivery.dkim import generate_key
from relay.store.change import Change
from relay.store.store import Store
from relay.users.dns_records import Findings, records_of
from relay.users.records import Domain, DomainKey, Removal
from relay.users.users import Users

_LONGEST_NAME: Final = 228  # With a selector and "._domainkey.", it must fit DNS's 253 characters.


class DomainOperations:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, store: Store, users: Users) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._users, self._directory = users, users.directory

    async def page(self, request: asks.ListDomains) -> gives.Domains:
        domains, text = self._directory.domains, request.search.lower()
        names = [
            name
            for name, domain in domains.items()
            if text in name
            and request.user in (None, domain.user)
            and not (request.unverified and domain.verified)
        ]
        page = nsmallest(request.limit + 1, (name for name in names if name > request.cursor))
        cursor = page[-2] if len(page) > request.limit else None
        return gives.Domains(
            [self._shown(domains[name]) for name in page[: request.limit]], len(names), cursor
        )

    async def show(self, request: asks.NameDomain) -> gives.Domain:
        return self._shown(self._domain(request))

    async def put(self, request: asks.PutDomain) -> gives.Domain:
        name, directory = _name(request.domain, "domain"), self._directory
        return_path = request.return_path and self._return_path(request.return_path, name)
        key: DomainKey | None = None

        def decide(_: Change) -> list[Domain]:
            now = self._clock.now()
            if (domain := directory.domains.get(name)) is None:
                self._check_is_free(name, request.user or "")
                if key is None:
                    return []
                domain = Domain(name=name, user=request.user or "", created=now, changed=now, keys=(key,))
            elif request.user not in (None, domain.user):
                raise Problem(HTTPStatus.CONFLICT, f"{name} is already {_whose(domain)}; remove it first")
            if return_path is not None and return_path != domain.return_path:
                others = tuple(purpose for purpose in domain.published if purpose != "return_path")
                domain = replace(domain, return_path=return_path, published=others, changed=now)
            return [domain]

        await directory.change(decide)
        if name not in directory.domains:  # A key is slow to make, so the checks came first.
            key = await self._new_key(name)
            await directory.change(decide)
        return await self.show(asks.NameDomain(domain=name))

    async def remove(self, request: asks.NameDomain) -> gives.DomainRemoved:
        await self._directory.change(lambda _: [Removal(Domain, self._domain(request).name)])
        return gives.DomainRemoved(_name(request.domain, "domain"))

    async def verify(self, request: asks.NameDomain) -> gives.Domain:
        await self._directory.catch_up()
        findings = await self._users.verifier.verify(self._domain(request))
        return self._shown(self._domain(request), findings)

    async def rotate(self, request: asks.NameDomain) -> gives.Domain:
        """Asking again while a new key awaits its record gives the same key."""
        key = await self._new_key(_name(request.domain, "domain"))

        def decide(_: Change) -> list[Domain]:
            domain = self._domain(request)
            kept, newest = domain.keys, domain.keys[-1]
            if not newest.published:
                if domain.verified and self._users.keyring.sealer.opens(domain.name, newest.sealed):
                    return []
                kept = kept[:-1]
            return [replace(domain, keys=(*kept, key), changed=self._clock.now())]

        await self._directory.change(decide)
        return await self.show(request)

    def _domain(self, request: asks.NameDomain) -> Domain:
        """To a user, another's domain is one that does not exist."""
        name = _name(request.domain, "domain")
        domain = self._directory.domains.get(name)
        if domain is None or request.user not in (None, domain.user):
            raise Problem(HTTPStatus.NOT_FOUND, f"the domain {name} is not registered")
        return domain

    def _check_is_free(self, name: str, user: str) -> None:
        """A signature for a domain also vouches for its parents and subdomains (RFC 7489 §3.1.1)."""
        directory, suffix = self._directory, f".{name}"
        if user and not directory.user(user):
            raise invalid(f"user: there is no user {user[:128]!r}")
        for key in self._settings().dkim:
            if key.domain == name or (user and key.domain.endswith(suffix)):
                raise Problem(HTTPStatus.CONFLICT, f"{key.domain} has a key in the settings file")
        over = directory.domain_over(name)
        under = [one for one in directory.domains.values() if one.name.endswith(suffix)] if user else []
        for other in [over, *under] if over and over.user else under:
            if other.user != user:
                raise Problem(HTTPStatus.CONFLICT, f"{name} overlaps {other.name}, which is {_whose(other)}")
        if user and (others := directory.users_listing(name) - {user}):
            raise Problem(HTTPStatus.CONFLICT, f"{name} is in the sender_domains of the user {min(others)}")

    def _return_path(self, text: str, domain: str) -> str:
        host = _name(text, "return_path")
        if not host.endswith(f".{domain}"):
            raise invalid(f"return_path: for SPF to align, it must be a subdomain, such as bounces.{domain}")
        if not self._settings().feedback.domain:
            raise invalid("return_path: it needs feedback.domain in the settings, which it is an alias of")
        return host

    async def _new_key(self, domain: str) -> DomainKey:
        sealer = sealer_for_new_secret(self._users, self._store)
        private, record = await asyncio.to_thread(generate_key, as_der=True)
        # A selector is never used twice, so no resolver can have an older answer for it.
        selector = f"r{time.strftime('%y%m%d', time.gmtime(self._clock.now()))}{secrets.token_hex(3)}"
        return DomainKey(selector, record, sealer.seal(domain, private))

    def _shown(self, domain: Domain, findings: Findings | None = None) -> gives.Domain:
        records = [
            gives.DnsRecord(
                one.name, one.type, one.value, one.purpose, one.published,
                gives.time_or_none(one.needed_until),
                found.problem if findings and (found := findings.get((one.name, one.value))) else "",
            )
            for one in records_of(domain, self._settings())
        ]  # fmt: skip
        return gives.Domain(
            domain=domain.name,
            user=domain.user or None,
            verified=domain.verified,
            rotating=domain.verified and not domain.keys[-1].published,
            key_error=self._users.keyring.fault_of(domain),
            return_path=domain.return_path or None,
            created=format_time(domain.created),
            records=records,
        )


def _name(text: str, field: str) -> str:
    name = str(parsed(values.Domain.read, text, field))
    if (
        "." not in name
        or name.startswith("[")
        or name.rpartition(".")[2].isdigit()
        or len(name) > _LONGEST_NAME
    ):
        raise invalid(f"{field}: give a name such as example.com, of {_LONGEST_NAME} characters at most")
    return name


def _whose(domain: Domain) -> str:
    return f"the user {domain.user}'s" if domain.user else "the operator's"
