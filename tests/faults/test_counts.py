"""A warm-up's allowance and the reports' counts, when the real process is killed amid deliveries."""

import asyncio
import json
import sys
import tomllib

import tomli_w

from relay.sink.misbehaviour import Gate
from relay.sink.names import NameServer
from tests.cluster.conftest import eventually
from tests.scheduler.conftest import NEW, OLD, people

ALLOWANCE, EACH_LIFE, LIVES = 30, 25, 3


async def ask(process, *command):
    program = [sys.executable, "-c", "from relay.cli import main; main()", "--config", "relay.toml", "--json"]
    child = await asyncio.create_subprocess_exec(
        *program, *command, cwd=process.folder, stdout=asyncio.subprocess.PIPE
    )
    printed, _ = await child.communicate()
    return [json.loads(line) for line in printed.splitlines()]


async def test_kills_neither_renew_an_allowance_nor_change_a_report(process, sink):
    async with NameServer() as names:
        names.add("one.test", "A", "127.0.0.1")
        path = process.folder / "relay.toml"
        settings = tomllib.loads(path.read_text()) | {
            "routes": [],
            "sources": [{"address": OLD}, {"address": NEW, "weight": 100, "warm_up": [ALLOWANCE]}],
            "dns": {"servers": [names.address]},
            "delivery": {"port": sink.port, "allow_networks": ["127.0.0.0/8"], "mta_sts": False},
        }
        path.write_text(tomli_w.dumps(settings))
        for life in range(LIVES):
            sink.on("end", gate := Gate())
            await process.start()
            for recipient in people(EACH_LIFE, name=f"life{life}-"):
                assert (await process.send(recipient))[0] == 250
            await ask(process, "report")  # So that each life counts some of the events.
            enough = len(sink.mail) + EACH_LIFE // 2
            gate.open()
            await sink.wait_for(enough)
            await process.kill()
        await process.start()

        async def all_delivered():
            rows = await ask(process, "report", "--by", "source")
            return rows if sum(row["delivered"] for row in rows) >= EACH_LIFE * LIVES else None

        counts = {
            row["source"]: (row["accepted"], row["delivered"]) for row in await eventually(all_delivered)
        }
        total = EACH_LIFE * LIVES
        assert counts == {"": (total, 0), NEW: (0, ALLOWANCE), OLD: (0, total - ALLOWANCE)}
        (listed,) = await ask(process, "sources", "list", NEW)
        assert [site["used"] for site in listed["sources"][0]["sites"]] == [ALLOWANCE]
        assert len(set(sink.delivered)) == total
