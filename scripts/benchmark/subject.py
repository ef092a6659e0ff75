"""The relay under test: the installed command, with default settings but for where things are."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Final

import aiohttp
import tomli_w

from benchmark.lab import Lab
from benchmark.postgres import Postgres, postgres
from benchmark.source import SECRET
from benchmark.system import (
    LOOPBACK,
    PATIENCE,
    Failed,
    cpu_seconds,
    daemon,
    free_port,
    listening,
    proc_megabytes,
    run,
)

COMMANDS: Final = Path(sys.executable).parent


class Relay:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.port, self.http_port = free_port(), free_port()
        self.database: Postgres | None = None
        self.process = contextlib.AsyncExitStack()
        self._words = (COMMANDS / "relay", "--config", home / "relay.toml")

    async def restart(self) -> float:
        """Gives the seconds from launch until it listens."""
        await self.process.aclose()
        began = time.monotonic()
        self.pid = await self.process.enter_async_context(
            daemon(*self._words, "run", log=self.home / "log", ready=lambda: listening(self.port))
        )
        return time.monotonic() - began

    async def command(self, *words: object) -> str:
        return await run(*self._words, *words)

    async def api(self, method: str, path: str, **fields: object) -> Any:
        given: dict[str, Any] = {"params" if method == "GET" else "json": fields}
        url, headers = f"http://{LOOPBACK}:{self.http_port}/v1/{path}", {"Authorization": f"Bearer {SECRET}"}
        try:
            async with (
                asyncio.timeout(PATIENCE),
                aiohttp.request(method, url, headers=headers, **given) as answer,
            ):
                if not answer.ok:
                    raise Failed(f"{method} {path}: {await answer.text()}")
                return await answer.json()
        except TimeoutError:
            raise Failed(f"no answer to {method} {path} within {PATIENCE} s") from None

    async def expect_queued(self, count: int) -> None:
        if (queued := (await self.api("GET", "status"))["queued"]) != count:
            raise Failed(f"{queued} recipients are queued, not {count}")

    def resident_mb(self, *, peak: bool = False) -> float:
        return proc_megabytes(f"{self.pid}/status", "VmHWM" if peak else "VmRSS")

    async def disk_mb(self) -> float:
        if self.database:
            return await self.database.size() / 1e6
        return sum(file.stat().st_size for file in (self.home / "data").rglob("*")) / 1e6

    async def cpu_percent(self, seconds: float) -> float:
        """Of one core, over the coming seconds."""
        before = cpu_seconds(self.pid)
        await asyncio.sleep(seconds)
        return 100 * (cpu_seconds(self.pid) - before) / seconds


@contextlib.asynccontextmanager
async def running_relay(
    lab: Lab,
    *,
    sink_port: int = 0,
    store: str = "",
    store_key: str = "",
    listener: dict[str, Any] | None = None,
    **more: Any,
) -> AsyncIterator[Relay]:
    """On an empty queue. `more` are further settings."""
    async with contextlib.AsyncExitStack() as parts:
        relay = Relay(parts.enter_context(lab.scratch()))
        settings = more | {
            "hostname": "relay.test",
            "data_dir": "data",
            "listeners": [{"address": f"{LOOPBACK}:{relay.port}", **(listener or {})}],
            "http": {"address": f"{LOOPBACK}:{relay.http_port}", "token": SECRET},
            "dns": {"servers": [f"{LOOPBACK}:{lab.dns_port}"]},
            "delivery": {"port": sink_port or lab.sink_port, "allow_networks": ["127.0.0.0/8"]},
        }
        settings["store"] = {"key": store_key} if store_key else {}
        if (store or lab.options.store) == "postgres":
            relay.database = await parts.enter_async_context(postgres(lab))
            settings["store"]["url"] = relay.database.url
        (relay.home / "relay.toml").write_text(tomli_w.dumps(settings))
        await parts.enter_async_context(relay.process)
        await relay.restart()
        yield relay
