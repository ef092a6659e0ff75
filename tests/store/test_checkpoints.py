"""How long SQLite's log gets before it is copied into the database."""

import os
import subprocess
import sys

import pytest

from relay.core.model import State
from tests.store.conftest import add, finish

# A limit on the size of files stands for a full disk. It holds for a whole process, so this has its own.
LOG_THAT_CANNOT_GROW = """
import resource, sqlite3, sys
from relay.store.sqlite import Sqlite
db = Sqlite(sqlite3.connect(sys.argv[1], isolation_level=None))
for sql in ("PRAGMA journal_mode = WAL", "CREATE TABLE t AS SELECT 0 AS n"):
    db.execute(sql)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for _ in range(40):
    try:
        db.transact(lambda db: db.execute("UPDATE t SET n = n + 1"))
    except sqlite3.OperationalError:
        print(end="failed ")
print(db.value("SELECT n FROM t"))
"""


@pytest.fixture
def engine():
    return {}


async def test_small_commits_keep_the_log_short(store):
    for _ in range(150):
        await finish(store, State.DELIVERED, *(await add(store)).rows)
    assert os.path.getsize(f"{store.folder.database}-wal") < 5_000_000


def test_a_log_that_cannot_grow_is_used_again_from_its_start(tmp_path):
    words = [sys.executable, "-c", LOG_THAT_CANNOT_GROW, tmp_path / "queue.db"]
    *failures, made = subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()
    assert 0 < len(failures) < 5 and int(made) == 40 - len(failures)
