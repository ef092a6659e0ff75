"""The systemd unit. No systemd need be running."""

import asyncio
import re
import shlex
import socket
import subprocess

import pytest

from relay.sink.server import Sink
from tests.config.loading import ROOT
from tests.install.job import on_loopback, running
from tests.programs import require
from tests.sendmail.running import SCRIPTS, clean_environment


@pytest.fixture
def unit(tmp_path):
    path = tmp_path / "relay.service"
    (tmp_path / "relay").symlink_to(SCRIPTS / "relay")  # The checkout's path may need quoting.
    path.write_text((ROOT / "config/relay.service").read_text().replace("/opt/relay/bin", str(tmp_path)))
    return path


def test_systemd_finds_no_fault_and_little_exposure(unit):
    analyze = require("systemd-analyze")
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and "relay.service" not in verified.stderr, verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", unit], check=True)


async def test_its_commands_start_reload_and_stop_the_relay_and_systemd_is_told(unit, tmp_path_factory):
    (start,) = re.findall(r"(?m)^ExecStart=(.*)", unit.read_text())
    reload = " && ".join(re.findall(r"(?m)^ExecReload=(.*)", unit.read_text()))
    folder = tmp_path_factory.mktemp("unit")  # A socket's path must be short.
    (folder / "relay.toml").touch()

    async def told():
        return (await asyncio.get_running_loop().sock_recv(manager, 1000)).split()[0]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.setblocking(False)
        async with Sink() as sink:
            environment = clean_environment(
                RELAY_CONFIG=str(folder / "relay.toml"),
                NOTIFY_SOCKET=str(folder / "notify"),
                **on_loopback(sink),
            )
            async with running(shlex.split(start), environment, folder) as (process, _):
                assert await told() == b"READY=1"
                environment["MAINPID"] = str(process.pid)
                assert subprocess.call(reload, shell=True, env=environment) == 0
                assert [await told(), await told()] == [b"RELOADING=1", b"READY=1"]
                (folder / "relay.toml").write_text("typo = 1")
                assert subprocess.call(reload, shell=True, env=environment) == 2
        assert await told() == b"STOPPING=1"
