"""The hosts file, for a route's host. The system's resolver would go on to ask its own servers."""

import ipaddress
from contextlib import suppress
from pathlib import Path
from typing import Final

from relay.config.watched import Watched

HOSTS_FILE: Final = Path("/etc/hosts")

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class HostsFile:
    def __init__(self) -> None:
        self._names: Watched[dict[str, list[_Address]]] | None = None

    def addresses(self, name: str, version: int) -> tuple[str, ...] | None:
        """None if the file lacks the name. If it has it, DNS must not add addresses of the other version."""
        self._names = self._names or Watched([HOSTS_FILE], _read)
        listed = self._names.current().get(name.lower().removesuffix("."))
        return tuple(str(one) for one in dict.fromkeys(listed) if one.version == version) if listed else None


def _read() -> dict[str, list[_Address]]:
    names: dict[str, list[_Address]] = {}
    with suppress(OSError):
        for line in HOSTS_FILE.read_text("utf-8-sig", "replace").splitlines():
            with suppress(ValueError):  # The C library skips what it cannot read, too.
                address, *listed = line.partition("#")[0].split()
                parsed = ipaddress.ip_address(address)
                for name in listed:
                    names.setdefault(name.lower().removesuffix("."), []).append(parsed)
    return names
