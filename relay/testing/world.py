"""What a relay under test sees of the outside: a name server, and sinks on loopback."""

import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Final

from relay.clock import Clock
from relay.config.tables import Raw
from relay.core.units import parse_endpoint
from relay.sink.mail import Mail
from relay.sink.names import NameServer
from relay.sink.server import Sink

SINK_NAME: Final = "sink.test"
SENDER: Final = "app@example.com"
ANY_PORT: Final = "127.0.0.1:0"
_TTL: Final = 86400
_DEFAULTS: Final[Raw] = {
    "hostname": "relay.test",
    "stop_timeout": "1s",
    "limits": {"min_free_disk": 0},
    "delivery": {"allow_networks": ["127.0.0.0/8"]},
    "http": {"address": ANY_PORT},
    "listeners": [{}],
}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Raw:
    """Tables are merged key by key, anything else is replaced, and None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def _quiet_port() -> int:
    """Free, and below the ports that the system hands out: those may be taken at the other addresses."""
    for _ in range(100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(22_000)))
            return port
    return 0


class _Recording(Sink):
    def __init__(self, all_mail: list[Mail], *place: Any, **options: Any) -> None:
        super().__init__(*place, **options)
        self._all_mail = all_mail

    async def take(self, mail: Mail) -> None:
        await super().take(mail)
        self._all_mail.append(mail)


class World:
    """Use it on the relay's thread."""

    def __init__(self, clock: Clock, *, by_mx: bool) -> None:
        self._clock, self._by_mx = clock, by_mx
        self.names = NameServer()
        self.sinks: dict[str, Sink] = {}  # By host name.
        self.mail: list[Mail] = []

    async def start(self, sink_options: Mapping[str, Any]) -> None:
        await self.names.start()
        await self.host(SINK_NAME, sink_options)
        if self._by_mx:  # So that DSNs have somewhere to go.
            await self.mx(SENDER.partition("@")[2], [SINK_NAME], {})

    async def stop(self) -> None:
        for sink in self.sinks.values():
            await sink.stop()
        await self.names.stop()

    async def host(self, name: str, options: Mapping[str, Any]) -> Sink:
        """MX hosts all have the same port, so each sink has an address of its own."""
        if name not in self.sinks:
            address = str(ipaddress.IPv4Address("127.0.0.1") + len(self.sinks))
            port = self.sinks[SINK_NAME].port if self.sinks else _quiet_port()
            sink = _Recording(self.mail, address, port, **{"clock": self._clock, "hostname": name, **options})
            self.sinks[name] = await sink.start()
            self.names.add(name, "A", address, ttl=_TTL)
        elif options:
            raise ValueError(f"there is already a sink called {name}; change its attributes instead")
        return self.sinks[name]

    async def mx(self, domain: str, hosts: Sequence[str], options: Mapping[str, Any]) -> Sink:
        sinks = [await self.host(name, options) for name in hosts]
        self.names.remove(domain, "MX")
        self.names.add(domain, "MX", *(f"{10 * n} {name}." for n, name in enumerate(hosts, 1)), ttl=_TTL)
        return sinks[0]

    async def settings(self, given: Raw) -> Raw:
        """What a test gave, completed, and aimed at this world."""
        port = self.sinks[SINK_NAME].port
        ours = {"dns": {"servers": [self.names.address]}, "delivery": {"port": port}}
        raw = merged(merged(_DEFAULTS, given), ours)
        raw["listeners"] = [{"address": ANY_PORT} | listener for listener in raw["listeners"]]
        routes = list(raw.get("routes", []))
        if not self._by_mx:
            routes.append({"name": "sink"})
        raw["routes"] = [
            route
            if route.get("mx")
            else route
            | {"hosts": [await self._aimed(host, port) for host in _listed(route.get("hosts", SINK_NAME))]}
            for route in routes
        ]
        return raw

    async def _aimed(self, host: str, port: int) -> str:
        """A route's host gets a sink of its own, unless it is given as an address."""
        name = parse_endpoint(host, port).host
        try:
            ipaddress.ip_address("::1" if name == "localhost" else name)
        except ValueError:
            await self.host(name, {})
            return f"{name}:{port}"
        return host


def _listed(hosts: str | list[str]) -> list[str]:
    return [hosts] if isinstance(hosts, str) else hosts
