"""Putting one question to the recursive name servers.

dnspython's own resolver is not used: it takes more CPU, and starts each look-up at the first server even
while that one is dead.
"""

import asyncio
import os
import secrets
import socket
import struct
from collections import deque
from pathlib import Path
from typing import Any, Final

import dns.asyncbackend
import dns.asyncquery
import dns.exception
import dns.inet
import dns.message
import dns.name
import dns.rcode
from dns.flags import AD, QR, RD, TC
from dns.rdataclass import IN
from dns.rdatatype import RdataType

from relay.config.settings import Dns
from relay.config.watched import Watched
from relay.core.units import Endpoint
from relay.delivery.dns.answers import Answer, BadReply, answer_in
from relay.delivery.dns.replies import HEADER, Reply, read_reply

RESOLV_CONF: Final = Path("/etc/resolv.conf")
MOST_SOCKETS: Final = 128  # For first tries, and as many again for later ones.
_FIRST_WAIT: Final = 1.0  # Doubles with each round of the servers.
_TCP_WAIT: Final = 5.0
_EDNS_SIZE: Final = 1232  # The most that no common path fragments.
_LARGEST_DATAGRAM: Final = 8192  # Some servers send more than they were offered.
_NO_EDNS: Final = (dns.rcode.FORMERR, dns.rcode.NOTIMP, dns.rcode.BADVERS)  # RFC 6891 §7.
_QR, _TC = int(QR), int(TC)
_OPCODE: Final = 0x7800  # These bits are zero for a query and its reply.
_BACKEND: Final[Any] = dns.asyncbackend.get_backend("asyncio")


class Unanswered(Exception):
    """Its text says why, in words for people."""


def system_servers(path: Path) -> list[Endpoint]:
    """Empty if the file is missing or names none. dnspython's reader refuses a file for one bad line."""
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return []
    return [
        Endpoint(words[1], 53)
        for words in map(str.split, lines)
        if len(words) > 1 and words[0] == "nameserver" and dns.inet.is_address(words[1])
    ]


class NameServers:
    def __init__(self, settings: Dns, resolv_conf: Path = RESOLV_CONF) -> None:
        self._timeout = float(settings.timeout)
        self._wants_dnssec = settings.trust_ad
        # RFC 6840 §5.7: AD in a query asks for the verdict without the signatures.
        self._flags = int(RD | AD if settings.trust_ad else RD)
        self._resolv_conf = resolv_conf
        if configured := [server.endpoint for server in settings.servers]:
            self._servers = Watched([], lambda: configured)
        else:
            self._servers = Watched([resolv_conf], lambda: system_servers(resolv_conf))
        self._last_good: Endpoint | None = None
        # Kept apart, so that names that never answer cannot take every socket from those that do.
        self._first_tries = asyncio.Semaphore(MOST_SOCKETS)
        self._later_tries = asyncio.Semaphore(MOST_SOCKETS)

    async def ask(self, name: str, kind: RdataType) -> Answer:
        """A silent server is tried again until the time is up; one that fails is not."""
        turns = deque((server, _FIRST_WAIT) for server in self._in_order())
        loop, absolute = asyncio.get_running_loop(), _absolute(name)
        why = f"no name server is set in {self._resolv_conf} or in dns.servers"
        deadline = None
        while turns:
            server, wait = turns.popleft()
            async with self._first_tries if deadline is None else self._later_tries:
                now = loop.time()
                deadline = deadline or now + self._timeout
                if now >= deadline:
                    break
                try:
                    reply = await self._exchange(server, absolute, kind, wait, deadline)
                    answer = answer_in(reply, absolute, kind)
                except TimeoutError:
                    why = "the name server did not answer in time"
                    turns.append((server, wait * 2))
                except BadReply as error:
                    why = f"the name server {error}"
                except dns.exception.DNSException:
                    why = "the name server sent a malformed reply"
                except EOFError:
                    why = "the name server closed the connection"
                except OSError as error:
                    why = f"the name server cannot be reached ({os.strerror(error.errno or 0)})"
                else:
                    self._last_good = server
                    return answer
        raise Unanswered(why)

    def _in_order(self) -> list[Endpoint]:
        """The last to answer goes first, so that a dead server does not cost every look-up a wait."""
        servers = self._servers.current()
        return sorted(servers, key=lambda server: server != self._last_good) if len(servers) > 1 else servers

    async def _exchange(
        self, server: Endpoint, name: dns.name.Name, kind: RdataType, wait: float, deadline: float
    ) -> Reply:
        """Plain UDP, then EDNS, then TCP, until the reply fits. EDNS costs CPU, and few answers need it."""
        now, question = (
            asyncio.get_running_loop().time,
            (name.to_wire() or b"") + struct.pack("!2H", kind, IN),
        )
        for edns in (True,) if self._wants_dnssec else (False, True):
            query_id = secrets.randbits(16)
            if edns:
                query = dns.message.make_query(
                    name, kind, use_edns=0, payload=_EDNS_SIZE, id=query_id, flags=self._flags
                ).to_wire()
            else:  # Building it as a message takes ten times as long.
                query = struct.pack(HEADER, query_id, self._flags, 1, 0, 0, 0) + question
            async with asyncio.timeout_at(min(deadline, now() + wait)):
                reply = read_reply(await _over_udp(server, query, query_id, question), question)
            if not (reply.flags & _TC or (edns and reply.code in _NO_EDNS)):
                return reply
        async with asyncio.timeout_at(min(deadline, now() + _TCP_WAIT)):
            message = await dns.asyncquery.tcp(
                dns.message.make_query(name, kind, flags=self._flags),
                server.host, port=server.port, ignore_trailing=True, backend=_BACKEND,
            )  # fmt: skip
        return read_reply(message.wire or b"", question)


async def _over_udp(server: Endpoint, query: bytes, query_id: int, question: bytes) -> bytes:
    """A socket of its own gives the query a random port; being connected, it hears only this server."""
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    # dnspython's asyncio socket would make and close a transport for each query, which is slower.
    with socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as udp:
        udp.connect(tuple(server))
        udp.send(query)
        while True:
            wire = await asyncio.get_running_loop().sock_recv(udp, _LARGEST_DATAGRAM)
            if _is_reply_to(wire, query_id, question):
                return wire


def _absolute(name: str) -> dns.name.Name:
    """dnspython's parser is slow. Only a CNAME's target can need it: it may be the root, or hold escapes."""
    if name == "." or "\\" in name:
        return dns.name.from_text(name)
    return dns.name.Name([*name.encode().split(b"."), b""])


def _is_reply_to(wire: bytes, query_id: int, question: bytes) -> bool:
    """Anything else is a stray or a forgery (RFC 5452 §9.1)."""
    if len(wire) < (start := struct.calcsize(HEADER)):
        return False
    own_id, flags, questions, *_ = struct.unpack_from(HEADER, wire)
    if own_id != query_id or flags & (_QR | _OPCODE) != _QR:
        return False
    if not questions:  # Servers that refuse a query do not always repeat it.
        return read_reply(wire, question).code not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)
    return questions == 1 and wire[start : start + len(question)].lower() == question.lower()
