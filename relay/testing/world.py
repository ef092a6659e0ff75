"""What a relay under test sees of the outside: a name server, and sinks on loopback."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any, Final

from relay.clock import Clock
from relay.config.tables import Raw
from relay.core.units import parse_endpoint
from relay.sink.mail import Mail
from relay.sink.names import NameServer
from relay.sink.server import Sink
from relay.testing.ports import Ports

SINK_NAME: Final = "sink.test"
SENDER: Final = "app@example.com"
_ANY_PORT: Final = "127.0.0.1:0"
_TTL: Final = 86400
_DEFAULTS: Final[Raw] = {
    "hostname": "relay.test",
    "stop_timeout": "1s",
    "limits": {"min_free_disk": 0},
    "delivery": {"allow_networks": ["127.0.0.0/8"]},
    "http": {"address": _ANY_PORT},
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
        self._ports = Ports()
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

    def close(self) -> None:
        self._ports.close()

    async def host(self, name: str, options: Mapping[str, Any]) -> Sink:
        """MX hosts all have the same port, so each sink has an address of its own."""
        if name not in self.sinks:
            address = str(ipaddress.IPv4Address("127.0.0.1") + len(self.sinks))
            port = self._ports.of("sinks")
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

    async def settings(self, given: Raw, *, any_login: bool) -> Raw:
        """What a test gave, completed, and aimed at this world."""
        port = self.sinks[SINK_NAME].port
        ours = {"dns": {"servers": [self.names.address]}, "delivery": {"port": port}}
        raw = merged(merged(_DEFAULTS, given), ours)
        usual = {"address": _ANY_PORT, "auth_without_tls": any_login}
        raw["listeners"] = [
            self._with_port(usual | listener, f"listeners[{number}]")
            for number, listener in enumerate(raw["listeners"])
        ]
        raw |= {name: self._with_port(raw[name], name) for name in ("http", "public") if name in raw}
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

    def _with_port(self, table: Raw, name: str) -> Raw:
        if "address" not in table:
            return table
        return table | {"address": self._ports.filled_in(table["address"], name)}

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
