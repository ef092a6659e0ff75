"""Ports that stay a test's own while its relay or a sink is stopped."""

import socket
from collections.abc import Hashable


class Ports:
    """A socket that is bound and does not listen keeps the system from giving its port to another program.

    It takes no connections. A server can still listen on that port, since both set SO_REUSEADDR.
    """

    def __init__(self) -> None:
        self._holders: dict[Hashable, socket.socket] = {}

    def of(self, purpose: Hashable, *, ipv6: bool = False) -> int:
        """The same port each time for one purpose, free at all of this machine's addresses."""
        if purpose not in self._holders:
            holder = self._holders[purpose] = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", 0))
        port: int = self._holders[purpose].getsockname()[1]
        return port

    def filled_in(self, address: object, setting: str) -> object:
        """An address that asks for any port, as "127.0.0.1:0" does, gets the one kept for this setting."""
        if not (isinstance(address, str) and address.endswith(":0")):
            return address
        return f"{address.removesuffix(':0')}:{self.of((setting, address), ipv6=address.startswith('['))}"

    def close(self) -> None:
        for holder in self._holders.values():
            holder.close()
