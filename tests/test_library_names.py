"""The private names of libraries that the relay reaches for. A new version that drops one fails here."""

import asyncio
import inspect
import sqlite3
import ssl
import sys

import aiosqlite
from aiosmtpd.smtp import SMTP

from tests.delivery.parts import handshake


def missing(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


async def test_aiosmtpd():
    made = []

    def make():
        made.append(SMTP(None, hostname="relay.test", loop=asyncio.get_running_loop()))
        return made[0]

    async with await asyncio.get_running_loop().create_server(make, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await reader.readline()
        [smtp] = made
        timers = "_reset_timeout _timeout_cb _timeout_duration _timeout_handle"
        assert not missing(smtp, f"_handler_coroutine _over_ssl _paused {timers}")
        assert not missing(smtp._writer, "_transport")
        writer.close()


def test_aiosmtpd_starts_the_command_loop_that_we_replace():
    assert "self._handle_client()" in inspect.getsource(SMTP.connection_made)


async def test_aiosqlite():
    async with aiosqlite.connect(":memory:") as connection:
        assert isinstance(connection._conn, sqlite3.Connection)
        connection._tx.put_nowait((done := asyncio.get_running_loop().create_future(), lambda: 8))
        assert await done == 8
        assert await connection._execute(lambda db: db.execute("SELECT 7").fetchall(), connection._conn) == [
            (7,)
        ]


def test_ssl_gives_the_chain_that_a_peer_presented(pki):
    session = handshake(pki.verifying(), pki.serving("mx.test"), "mx.test")
    if sys.version_info >= (3, 13):
        leaf = session.get_unverified_chain()[0]
    else:
        leaf = ssl.PEM_cert_to_DER_cert(session._sslobj.get_unverified_chain()[0].public_bytes())
    assert leaf == session.getpeercert(binary_form=True)
