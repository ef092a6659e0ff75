"""The command line."""

import argparse
import asyncio
import contextlib
import os
import platform
import resource
import signal
import sys
import tempfile
from pathlib import Path
from typing import Final

import uvloop

from benchmark import customers, features, feedback, pacing, rollups, scale
from benchmark.lab import Lab, Options
from benchmark.postfix import postconf
from benchmark.report import Scenario, Tables
from benchmark.system import Failed, Unavailable, isolate, proc_field, proc_megabytes, program, run
from benchmark.throughput import WORKLOADS, Workload


def _by_name(*scenarios: Scenario) -> dict[str, Scenario]:
    return {scenario.__name__.replace("_", "-"): scenario for scenario in scenarios}


GROUPS: Final[dict[str, dict[str, Scenario]]] = {
    "throughput": dict(WORKLOADS),
    "features": _by_name(
        *(features.http, features.sendmail, features.auth, features.webhook, features.bounces),
        *(features.huge, features.idle, features.database, features.sources, feedback.hooks),
    ),
    "scale": _by_name(
        *(scale.dead, scale.dead_domains, scale.urgent, scale.drain, scale.expiry, scale.many_domains),
        *(scale.suppressions, scale.operator, scale.retention, scale.warm_up, rollups.reports),
        customers.customers,
    ),
    "pacing": dict(pacing.SCENARIOS),
}
SCENARIOS: Final = {name: scenario for group in GROUPS.values() for name, scenario in group.items()}


def _parse_arguments() -> argparse.Namespace:
    listing = []
    for group, members in GROUPS.items():
        listing.append(f"\n{group}:")
        for name, scenario in members.items():
            about = scenario.about if isinstance(scenario, Workload | pacing.Paced) else scenario.__doc__
            listing.append(f"  {name:14}{about}")
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description="Time the relay against servers of the benchmark's own, on loopback.",
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", default=["throughput"], metavar="NAME", help="scenarios or groups (throughput)")
    add("--scale", type=float, default=1, help="multiplies counts and waits (1)")
    add("--rounds", type=int, default=3, help="runs to take the median of (3)")
    add("--limit", type=float, default=600, metavar="SECONDS", help="for each scenario (600)")
    add("--store", choices=["sqlite", "postgres"], default="sqlite", help="where the queue is kept (sqlite)")
    add("--alone", action="store_true", help="leave Postfix out")
    add("--folder", type=Path, default="/var/tmp", help="on the disk to measure (/var/tmp)")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in GROUPS | SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]!r}; --help lists them")
    if not (0 < given.scale <= 1000 and given.rounds > 0):
        parser.error("--scale must be above 0 and at most 1000, and --rounds at least 1")
    if not (given.folder.is_dir() and os.access(given.folder, os.W_OK)):
        parser.error(f"--folder: cannot write in {given.folder}")
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux")
    return given


async def _describe(options: Options) -> str:
    disk = (await run("df", "--output=fstype", options.folder)).split()[-1]
    facts = [
        f"{len(os.sched_getaffinity(0))} cores of {proc_field('cpuinfo', 'model name')}",
        f"{proc_megabytes('meminfo', 'MemTotal') / 1000:.0f} GB",
        disk + " (which syncs nothing: use --folder)" * (disk == "tmpfs"),
        f"Python {platform.python_version()}",
        *([f"Postfix {await postconf('mail_version')}"] if options.beside_postfix else []),
        f"store {options.store}, scale {options.scale:g}, rounds {options.rounds}",
    ]
    return ", ".join(facts)


async def _play(name: str, options: Options, tables: Tables) -> None:
    """Ends as soon as the sink finds a fault, or time is up."""

    async def report() -> None:
        async for figure in SCENARIOS[name](lab):
            tables.add(name, figure)

    lab = Lab(options)
    async with lab.open():
        playing = asyncio.create_task(report())
        try:
            ended, _ = await asyncio.wait(
                [playing, lab.sink.fault], timeout=options.limit, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            playing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await playing
        if lab.sink.fault.done():
            lab.sink.fault.result()
        if not ended:
            raise Failed(f"not finished within {options.limit:g} s; --limit allows more")


async def _play_all(names: list[str], options: Options) -> int:
    this = asyncio.current_task()
    assert this
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # So that what we started is stopped too.
        asyncio.get_running_loop().add_signal_handler(number, this.cancel)
    print(await _describe(options))
    tables, status = Tables(), 0
    for name in names:
        try:
            await _play(name, options, tables)
        except Unavailable as why:
            print(f"{name} is skipped: {why}", file=sys.stderr)
        except (Failed, OSError, EOFError) as why:
            print(f"{name} failed: {why}", file=sys.stderr)
            status = 1
    return status


def main() -> int:
    given = _parse_arguments()
    names = [name for asked in given.names for name in GROUPS.get(asked, [asked])]
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with tempfile.TemporaryDirectory(prefix="relay-bench-", dir=given.folder.absolute()) as path:
        folder, isolated, beside_postfix = Path(path), False, False
        folder.chmod(0o711)
        wants_postfix = not given.alone and not WORKLOADS.keys().isdisjoint(names)
        try:
            isolate(folder)
            isolated = True
            beside_postfix = wants_postfix and bool(program("postfix"))
        except Unavailable as why:
            if wants_postfix:
                print(f"Postfix is left out: {why}", file=sys.stderr)
        options = Options(
            folder, given.scale, given.rounds, given.limit, given.store, isolated, beside_postfix
        )
        try:
            return uvloop.run(_play_all(names, options))
        except asyncio.CancelledError:
            return 130


if __name__ == "__main__":
    sys.exit(main())
