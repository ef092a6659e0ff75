"""The benchmark still runs, and still notices mail that goes wrong. Its figures mean nothing at this size."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.programs import require

SCRIPTS = Path(__file__).parents[2] / "scripts"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def bench(*words, **environment):
    require("openssl")
    return subprocess.run(
        [sys.executable, "-m", "benchmark", "--scale", "0.001", "--rounds", "1", *words],
        cwd=SCRIPTS,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "name", ["signed", "http", "bounces", "urgent", "suppressions", "hooks", "shared", "customers", "reports"]
)
def test_scenario_gives_figures(name):
    done = bench(name)
    assert done.returncode == 0, done.stderr
    assert f"\n| {name} " in done.stdout


def test_the_users_own_relay_settings_are_ignored():
    done = bench("idle", RELAY_ROUTE_URL="this would stop a relay from starting")
    assert done.returncode == 0, done.stderr


def test_scenario_past_its_limit_fails_and_leaves_nothing():
    with tempfile.TemporaryDirectory() as folder:
        done = bench("idle", "--scale", "10", "--limit", "0.2", "--folder", folder)
        assert not os.listdir(folder)
    assert done.returncode == 1
    assert "idle failed: not finished" in done.stderr


def test_unknown_scenario_is_named():
    done = bench("smal")
    assert done.returncode == 2
    assert "no scenario 'smal'" in done.stderr


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda message: [message, message], "twice"),
        (lambda message: [message + b"more\r\n"], "changed its length"),
        (lambda message: [message.replace(b"X-Bench", b"X-Other")], "nobody sent"),
    ],
)
async def test_sink_notices(damage, fault, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmark.batch import SENDER, Batch, Load
    from benchmark.sink import Sink

    sink, batch = Sink(tls=None), Batch(0, Load(1))
    sink.batches.append(batch)
    envelope = f"MAIL FROM:<{SENDER}>\r\nRCPT TO:<{batch.recipients(0)[0]}>\r\nDATA\r\n".encode()
    with contextlib.closing(await sink.listen()) as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.sockets[0].getsockname()[1])
        for message in damage(batch.head(0, 0).encode() + batch.body):
            writer.write(envelope)
            await reader.readuntil(b"354")
            writer.write(message + b".\r\n")
            await reader.readline()  # The rest of the 354.
            await reader.readline()
        await asyncio.wait([sink.fault])
        writer.close()
    assert fault in str(sink.fault.exception())
