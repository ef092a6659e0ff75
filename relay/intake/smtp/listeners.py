"""The SMTP ports: who may connect, and how many."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

from relay.config.settings import Listener as ListenerSettings
from relay.core.units import Endpoint
from relay.delivery.tls.contexts import ServerContext, server_contexts
from relay.intake.admission import Admission
from relay.intake.envelope import subscriber
from relay.intake.logins import Logins
from relay.intake.smtp.channel import HANDSHAKE
from relay.intake.smtp.conversation import Conversation
from relay.intake.smtp.proxy import client_behind
from relay.intake.smtp.tls_failures import log_tls_failure
from relay.log import log

_ACCEPTED_AT_ONCE: Final = 32
_STRANGERS_SHARE: Final = 0.9  # The rest of the connections are kept for trusted_networks.


class CannotListen(Exception):
    pass


def bind(endpoint: Endpoint, setting: str) -> socket.socket:
    """A listening socket, or CannotListen with what to do about it."""
    try:
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        listening = socket.create_server(
            endpoint, family=family, backlog=1024, dualstack_ipv6=endpoint.host == "::"
        )
    except (OSError, ValueError) as error:
        advice = {
            errno.EADDRINUSE: f"another program has that port. Stop it, or change {setting}",
            errno.EACCES: f"ports below 1024 need CAP_NET_BIND_SERVICE. Grant that, or change {setting}",
            errno.EADDRNOTAVAIL: f"this machine has no such address. Change {setting}",
        }.get(getattr(error, "errno", 0), f"{error}. Check {setting}")
        raise CannotListen(f"cannot listen on {endpoint}: {advice}") from None
    listening.setblocking(False)
    return listening


def _plain_form(address: str) -> str:
    if ":" not in address:
        return address
    parsed = ipaddress.IPv6Address(address.partition("%")[0])
    return str(parsed.ipv4_mapped or parsed)


class _Listener:
    def __init__(
        self,
        listening: socket.socket,
        settings: ListenerSettings,
        disconnected: Callable[[Conversation], None],
    ) -> None:
        self.socket, self.settings, self.disconnected = listening, settings, disconnected
        self.tls: ServerContext | None = None

    def tls_context(self) -> ssl.SSLContext | None:
        return self.tls.current() if self.tls else None


class Listeners:
    def __init__(self, admission: Admission, logins: Logins) -> None:
        self._admission, self._logins = admission, logins
        self._loop = asyncio.get_running_loop()
        self._listeners: list[_Listener] = []
        self._greeting: set[asyncio.Task[None]] = set()
        self._awaiting_header: set[socket.socket] = set()  # From a balancer, which names its client first.
        self.conversations: set[Conversation] = set()
        self._per_client = Counter[str]()
        self._all_gone = asyncio.Event()

    @property
    def addresses(self) -> list[Endpoint]:
        return [Endpoint(*listener.socket.getsockname()[:2]) for listener in self._listeners]

    def open(self, wanted: Sequence[ListenerSettings]) -> None:
        """Listen on these and no others, keeping open connections. If it raises, nothing has changed."""
        contexts = server_contexts(wanted)
        spare, listeners = list(self._listeners), []
        with contextlib.ExitStack() as undo:
            for number, settings in enumerate(wanted):
                if listener := next((old for old in spare if old.settings.address == settings.address), None):
                    spare.remove(listener)
                else:
                    listening = self._bind(settings.address.endpoint, f"listeners[{number}].address")
                    listener = _Listener(undo.enter_context(listening), settings, self._disconnected)
                listeners.append(listener)
            undo.pop_all()
        for listener in spare:
            self._loop.remove_reader(listener.socket)
            listener.socket.close()
        self._listeners = listeners
        for listener, settings, context in zip(listeners, wanted, contexts, strict=True):
            listener.settings, listener.tls = settings, context
            self._watch(listener)

    async def close(self, timeout: float) -> None:
        """Messages that are on their way in get so long to arrive and be answered."""
        self.open([])
        for task in self._greeting:
            task.cancel()
        await asyncio.gather(*self._greeting, return_exceptions=True)
        self._all_gone.clear()
        for conversation in list(self.conversations):
            conversation.stop()
        if self.conversations:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._all_gone.wait(), timeout)
        for conversation in list(self.conversations):
            conversation.hang_up("421 4.3.2 The relay is shutting down; try again shortly")

    def _bind(self, endpoint: Endpoint, setting: str) -> socket.socket:
        try:
            return bind(endpoint, setting)
        except CannotListen:
            if held := next((one for one in self.addresses if one.port == endpoint.port), None):
                raise CannotListen(
                    f"cannot listen on {endpoint} while this relay has {held}: check {setting}, and restart"
                ) from None
            raise

    def _watch(self, listener: _Listener) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.socket, self._accept, listener)

    def _accept(self, listener: _Listener) -> None:
        """Taking only one at each turn of the loop would make the clients of a busy relay queue up."""
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                connection, peer = listener.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # Out of descriptors. The port stays readable, so waiting would spin.
                log.error("intake.cannot_accept", error=error.strerror)
                self._loop.remove_reader(listener.socket)
                self._loop.call_later(0.5, self._watch, listener)
                return
            connection.setblocking(False)
            task = self._loop.create_task(self._greet(listener, connection, peer[0]))
            self._greeting.add(task)
            task.add_done_callback(self._greeting.discard)

    async def _greet(self, listener: _Listener, connection: socket.socket, address: str) -> None:
        limits, settings = self._admission.settings().limits, listener.settings
        tls = listener.tls_context() if settings.tls == "implicit" else None
        conversation = None
        try:
            full = len(self.conversations) >= limits.connections
            if not full and address in settings.proxy_from:
                full = len(self._awaiting_header) >= limits.connections
                address = address if full else await self._client_behind(connection)
            address, full = _plain_form(address), full or len(self.conversations) >= limits.connections
            if full or not (address in settings.trusted_networks or self._has_room_for_stranger(address)):
                log.warning("intake.too_many_connections", client=address)
                connection.send(b"" if tls else b"421 4.3.2 Too many connections; try again later\r\n")
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            conversation = made = Conversation(self._admission, self._logins, listener, address)
            self.conversations.add(made)
            self._per_client[subscriber(address)] += 1
            await self._loop.connect_accepted_socket(
                lambda: made, connection, ssl=tls, ssl_handshake_timeout=HANDSHAKE if tls else None
            )
        except BaseException as error:
            if conversation is None:
                connection.close()
            else:
                self._disconnected(conversation)
            if not isinstance(error, OSError):
                raise
            if tls and conversation:
                log_tls_failure(address, error)
            else:
                log.info("intake.not_connected", client=address, error=str(error) or repr(error))

    async def _client_behind(self, connection: socket.socket) -> str:
        self._awaiting_header.add(connection)
        try:
            return await client_behind(connection)
        finally:
            self._awaiting_header.discard(connection)

    def _has_room_for_stranger(self, address: str) -> bool:
        limits = self._admission.settings().limits
        return (
            self._per_client[subscriber(address)] < limits.connections_per_client
            and len(self.conversations) < limits.connections * _STRANGERS_SHARE
        )

    def _disconnected(self, conversation: Conversation) -> None:
        if conversation in self.conversations:
            self.conversations.remove(conversation)
            client = subscriber(conversation.address)
            self._per_client[client] -= 1
            if not self._per_client[client]:
                del self._per_client[client]
            if not self.conversations:
                self._all_gone.set()
