"""A queue that fills its own disk, with `min_free_disk = 0`."""

import subprocess
import sys

import pytest

from relay.sink.misbehaviour import Gate
from relay.store.folder import DataFolder
from tests.faults.conftest import LARGE
from tests.programs import require, unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the small disk is made with Linux's tools")


@pytest.mark.parametrize("body", [LARGE, LARGE[:40_000], LARGE[:2000]], ids=len)
@pytest.mark.parametrize("refused", [False, True])
async def test_it_drains_and_takes_mail_again(process, sink, body, refused):
    mount = 'mount -t tmpfs -o size=10m none "$0" && exec "$@"'
    own_disk = [require("unshare"), "-rm", "sh", "-c", mount, process.data_dir.parent]
    if subprocess.run([*own_disk, "true"], capture_output=True).returncode:
        unavailable("this user cannot have a mount namespace")
    await process.start(*own_disk)
    sink.on("greeting", gate := Gate())
    name, accepted = "unknown" if refused else "u", 0
    async with process.client() as client:
        while (reply := await process.send(f"{name}@d{accepted}.test", body, client=client))[0] == 250:
            accepted += 1
    assert accepted and reply[0] == 452
    gate.open()
    await process.logged("delivered", times=accepted)  # The messages, or their DSNs.
    assert not [line for line in process.lines if "store.cannot_write" in line]
    assert (await process.send("after@one.test"))[0] == 250


def test_a_long_log_keeps_room_for_its_copy_even_if_a_reload_lowers_the_reserve(tmp_path):
    folder = DataFolder(tmp_path, reserve=256_000_000)
    for name in ("queue.db", "queue.db-wal"):
        (tmp_path / name).touch()
    folder.watch_database()
    assert DataFolder(tmp_path, reserve=20_000_000).longest_wal < 5_000_000 < folder.longest_wal
    assert folder._room_for_outcomes(waiting=1) > 1.9 * folder.longest_wal


def test_the_room_that_is_kept_grows_with_the_backlog(tmp_path):
    folder = DataFolder(tmp_path)
    for name in ("queue.db", "queue.db-wal"):
        (tmp_path / name).touch()
    folder.watch_database()
    assert folder.has_room(0, 0, waiting=1) and not folder.has_room(0, 0, waiting=10**12)
