"""A user's quota over a crash."""

import asyncio
import contextlib
import itertools

import aiosmtplib

from relay.core.passwords import hash_password
from tests.cluster.conftest import eventually

QUOTA = 60


async def test_a_quota_is_exact_however_often_the_relay_is_killed(process, sink):
    settings = process.folder / "relay.toml"
    text = settings.read_text().replace('"127.0.0.1:0"', '"127.0.0.1:0", auth_without_tls = true')
    settings.write_text(f'{text}[users.a]\npassword_hash = "{hash_password("pw")}"\nrate = "{QUOTA}/d"\n')
    numbers, accepted = itertools.count(), []

    async def send_until_refused(kill_at):
        with contextlib.suppress(aiosmtplib.SMTPException, OSError):
            async with process.client() as client:
                await client.login("a", "pw")
                for address in (f"u{number}@example.net" for number in numbers):
                    if (await process.send(address, client=client))[0] != 250:
                        return
                    accepted.append(address)
                    if len(accepted) == kill_at:
                        await process.kill()

    for kill_at in (10, 30, None):
        await process.start()
        await asyncio.gather(*(send_until_refused(kill_at) for _ in range(6)))

    # A message that was committed just before a kill is charged and delivered, though it got no answer.
    async def all_delivered():
        return len(set(sink.delivered)) >= QUOTA

    await eventually(all_delivered)
    await process.stop()
    assert len(set(sink.delivered)) == QUOTA and set(accepted) <= set(sink.delivered)
