"""What delivery needs from one version of the settings, and the addresses to try for a target."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from random import Random
from typing import Final, Literal, NamedTuple

from relay.caching import Recent
from relay.clock import Clock
from relay.config.settings import Settings, Source
from relay.core.hosts import in_order, is_guarded
from relay.core.model import Cause, Outcome, Scope, Stage, Verdict
from relay.core.verdict import trouble
from relay.delivery.dns.hosts_file import HostsFile
from relay.delivery.dns.resolver import DnsTrouble, Resolver
from relay.delivery.handshake import Handshake, HandshakeTools
from relay.delivery.loading import load
from relay.delivery.oauth import Tokens
from relay.delivery.outgoing import Preparer, SignersFor
from relay.delivery.refresh_tokens import RefreshTokens, TokenStore
from relay.delivery.target import Router, Target
from relay.delivery.tls.dane import dane_records
from relay.delivery.tls.mta_sts import MtaSts, PolicyStore

_DEAD_FOR: Final = 120.0
_MOST_OF_ONE_HOST: Final = 3


class Candidate(NamedTuple):
    host: str
    place: tuple[str, int]  # Its address and port.
    handshake: Handshake
    has_alternatives: bool


class Connector:
    """What delivery needs from one version of the settings. Raises SettingsError for a bad file."""

    def __init__(
        self,
        settings: Settings,
        policies: PolicyStore,
        saved_tokens: TokenStore,
        clock: Clock,
        rng: Random,
        scratch: Path,
        previous: "Connector | None" = None,
        signers_for: SignersFor = lambda *_: (),
    ) -> None:
        self._settings: Settings = settings
        self._clock, self._rng = clock, rng
        contexts, self.classifier = load(settings)
        # A reload keeps the DNS cache and the OAuth tokens, unless what they came from has changed.
        same_dns = previous and previous._settings.dns == settings.dns
        self.resolver: Resolver = (
            previous.resolver if previous and same_dns else Resolver(settings.dns, clock)
        )
        self._sts = MtaSts(self.resolver, clock, policies, lambda: contexts.client(True), self._is_allowed)
        self.router = Router(settings, self.resolver, self._sts)
        self.preparer = Preparer(signers_for, clock, scratch)
        same_roots = previous and previous._settings.delivery.ca_file == settings.delivery.ca_file
        replaced = previous._tools.tokens.refresh_tokens if previous else RefreshTokens(saved_tokens)
        tokens = previous._tools.tokens if previous and same_roots else Tokens(clock, contexts, replaced)
        self._tools: HandshakeTools = HandshakeTools(
            settings.delivery.timeouts, self.classifier, contexts, tokens, self.router.our_names, clock.now,
            previous._tools.early_envelopes if previous else Recent(10_000),
        )  # fmt: skip
        self._hosts_file = HostsFile()
        self._dead_until = Recent[tuple[str, int], float](10_000)

    async def candidates(
        self, target: Target, source: Source | None, failures: list[Outcome], *, probe: bool
    ) -> AsyncGenerator[Candidate, None]:
        """In the order to try them. A probe ignores what is remembered of failures.

        IPv4 comes first: receivers are stricter over IPv6, and most attempts then need no AAAA look-up.
        Why a host gave no address is added to `failures`.
        """
        ours = str(source.address) if source else "", (source and source.hostname) or self._settings.hostname
        versions: tuple[Literal[4, 6], ...] = (4, 6) if not source else (6,) if ":" in ours[0] else (4,)
        hosts = self._hosts(target, probe)
        for host, port in hosts:
            try:
                uses_dane = target.secure and target.tls != "off"
                dane = await dane_records(self.resolver, host, port, fresh=probe) if uses_dane else None
            except DnsTrouble as error:
                failures.append(_no_address(f"DNS failed: {error}", Scope.DOMAIN))
                continue
            before, any_found = len(failures), False
            for version in versions:
                try:
                    found = await self._look_up(target, host, version, probe)
                except DnsTrouble as error:
                    failures.append(_no_address(f"DNS failed: {error}"))
                    continue
                any_found |= bool(found)
                for address in found if len(found) < 2 else self._best_of(found, port):
                    if target.route or self._is_allowed(address):
                        handshake = Handshake(self._tools, target, host, port, dane, *ours)
                        yield Candidate(host, (address, port), handshake, len(hosts) > 1 or len(found) > 1)
                    else:
                        failures.append(_guarded(host, address))
            if len(failures) == before and not any_found:
                which = f" for {ours[0]}" if source else ""
                failures.append(_no_address(f"The mail server {host} has no address{which}"))

    def note_ill(self, host: str, place: tuple[str, int]) -> None:
        """The host goes last for a while."""
        for one in ((host, place[1]), place):
            self._dead_until.put(one, self._clock.now() + _DEAD_FOR)

    def note_well(self, host: str, place: tuple[str, int]) -> None:
        for one in ((host, place[1]), place) if self._dead_until else ():
            self._dead_until.pop(one, None)

    def close(self) -> None:
        self._sts.close()
        self._tools.tokens.close()
        self.resolver.close()

    def _hosts(self, target: Target, probe: bool) -> list[tuple[str, int]]:
        hosts: list[tuple[str, int]]
        if target.route:
            hosts = [host.endpoint for host in target.route.hosts]
        else:
            hosts = [(name, self._settings.delivery.port) for _, name in in_order(target.hosts, self._rng)]
        # The dead go last, but are not left out.
        return hosts if probe or len(hosts) == 1 else sorted(hosts, key=self._is_dead)

    def _is_dead(self, place: tuple[str, int]) -> bool:
        return self._dead_until.get(place, 0.0) > self._clock.now()

    def _best_of(self, addresses: Sequence[str], port: int) -> list[str]:
        shuffled = self._rng.sample(addresses, len(addresses))
        return sorted(shuffled, key=lambda address: self._is_dead((address, port)))[:_MOST_OF_ONE_HOST]

    async def _look_up(
        self, target: Target, host: str, version: Literal[4, 6], fresh: bool
    ) -> tuple[str, ...]:
        # An admin's own host may be in the hosts file, or under a search domain that only the system knows.
        is_address = ":" in host or host.replace(".", "").isdigit()
        is_admins = bool(target.route and target.route.hosts) and not is_address
        own_servers = self._settings.dns.servers and host != "localhost"
        if is_admins and own_servers and (listed := self._hosts_file.addresses(host, version)) is not None:
            return listed
        if own_servers or not is_admins:
            return (await self.resolver.addresses(host, version, fresh=fresh)).addresses
        family = socket.AF_INET if version == 4 else socket.AF_INET6
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, None, family=family, type=socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            if error.errno == socket.EAI_AGAIN:
                raise DnsTrouble(f"cannot look up {host}: {error.strerror}") from None
            return ()
        return tuple(dict.fromkeys(str(entry[4][0]) for entry in found))

    def _is_allowed(self, address: str) -> bool:
        return not is_guarded(address) or address in self._settings.delivery.allow_networks


def _no_address(words: str, scope: Scope = Scope.HOSTS) -> Outcome:
    return trouble(Stage.DNS, Cause.DNS, "4.4.3", words, scope=scope)


def _guarded(host: str, address: str) -> Outcome:
    words = f"The mail server {host} is at {address}, outside delivery.allow_networks"
    return trouble(Stage.DNS, Cause.BAD_DOMAIN, "5.4.4", words, verdict=Verdict.DOUBT)
