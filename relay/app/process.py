"""A relay as a process: signals, limits and the event loop."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

import uvloop

from relay.app.ready_file import ready_file
from relay.app.relay import Relay
from relay.config.errors import SettingsError
from relay.config.settings import Settings
from relay.intake.smtp.listeners import CannotListen
from relay.log import log

_DESCRIPTORS: Final = 65_536
_WAIT_FOR_START: Final = 1.0  # After a signal to stop.


def run(
    load: Callable[[], Settings],
    *,
    make: Callable[[Settings], Relay] = Relay,
    ready_path: Path | None = None,
    on_ready: Callable[[Relay], object] = lambda relay: None,
) -> None:
    """Until SIGTERM or SIGINT. `load` is called again at each SIGHUP."""
    settings = load()
    os.umask(0o077)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    log.configure(settings.log.format, settings.log.level)
    log.adopt_libraries()
    gc.set_threshold(20_000, 20, 100)  # Neither loading a queue nor mail leaves many cycles.
    try:
        uvloop.run(_serve(lambda: make(settings), load, ready_path, on_ready))
    finally:
        log.flush()


async def _serve(
    make: Callable[[], Relay],
    load: Callable[[], Settings],
    ready_path: Path | None,
    on_ready: Callable[[Relay], object],
) -> None:
    stop, hung_up = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hung_up)):
        asyncio.get_running_loop().add_signal_handler(number, event.set)

    async def reload_at_each_hang_up() -> None:
        while await hung_up.wait():
            hung_up.clear()
            _tell_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await _reload(relay, load)
            announce(relay)
            _tell_systemd("READY=1")

    with ready_file(ready_path) as announce:
        if not await _start(relay := make(), stop):
            log.info("stopped")
            return
        async with contextlib.AsyncExitStack() as running:
            running.push_async_callback(relay.stop)
            _tune_memory()
            announce(relay)
            _tell_systemd("READY=1")
            on_ready(relay)
            # A task of its own, since a reload can wait on a full disk, and a stop must not.
            reloads = asyncio.create_task(reload_at_each_hang_up(), name="reload")
            folder = relay.queue.store.folder
            folder.on_damage = stop.set
            if not folder.damage:
                await stop.wait()
            reloads.cancel()
            _tell_systemd("STOPPING=1")
            log.info("stopping")
    if folder.damage:
        raise folder.damage
    log.info("stopped")


async def _start(relay: Relay, stop: asyncio.Event) -> bool:
    """False if it was given up. A start can wait long for a database, and a stop must not."""
    starting, stopping = asyncio.create_task(relay.start()), asyncio.create_task(stop.wait())
    await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    await asyncio.wait([starting], timeout=_WAIT_FOR_START)
    starting.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await starting
    return not starting.cancelled()


async def _reload(relay: Relay, load: Callable[[], Settings]) -> None:
    try:
        await relay.reload(await asyncio.to_thread(load))
    except (SettingsError, CannotListen) as error:
        log.error("reload.refused", error=str(error), effect="the settings in force are unchanged")
    except Exception as error:
        log.bug("reload.failed", error)
    log.configure(relay.settings.log.format, relay.settings.log.level)


def _tune_memory() -> None:
    gc.freeze()  # What exists now lives long, so the collector need not look at it again.
    # glibc keeps free heap up to twice the largest block yet freed (mallopt(3), M_MMAP_THRESHOLD), so we
    # free a large one. Otherwise it returns a large message's buffers to the kernel after each write and
    # faults them in again, which costs about a fifth more CPU for a 5 MB message.
    bytes(8 << 20)


def _tell_systemd(state: str) -> None:
    """As sd_notify(3) does. A leading @ names a socket in the abstract namespace."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(1)
            manager.sendto(state.encode(), f"\0{address[1:]}" if address[0] == "@" else address)
    except OSError as error:
        log.warning("systemd.not_told", error=str(error))
