"""The SQLite queue and its folder."""

import asyncio
import os
import sqlite3
import stat

import pytest

from relay.core.model import State
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.opening import open_store
from relay.store.ownership import Ownership
from tests.store.conftest import NOW, add, arrival, finish, large_body, settings_in


@pytest.fixture
def engine():
    return {}


async def test_a_second_relay_is_kept_out(store, tmp_path):
    with pytest.raises(StoreError, match="another relay is using"):
        await open_store(settings_in(tmp_path), Ownership())
    assert (await add(store)).rows


async def test_commits_are_synced_and_files_private(store):
    await add(store)
    pragmas = await store.writer.run(
        lambda db: [db.value(f"PRAGMA {n}") for n in ("journal_mode", "synchronous")]
    )
    assert pragmas == ["wal", 2]
    paths = [store.folder.path, *store.folder.path.iterdir()]
    assert [path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


async def test_a_folder_that_cannot_be_made_says_what_to_do(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="set data_dir"):
        await open_store(settings_in(tmp_path, data_dir="file/data"), Ownership())


async def test_opening_removes_orphans_and_never_reuses_an_id(tmp_path):
    store = await open_store(settings_in(tmp_path), Ownership())
    kept, orphan = await add(store, body=await large_body(store)), await large_body(store)
    await store.close()
    store = await open_store(settings_in(tmp_path), Ownership())
    assert os.path.exists(kept.content.path) and not os.path.exists(orphan.path)
    assert store.ids.take(1, NOW - 3600) > kept.message.id
    await store.close()


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"?" * 9999)]
)
async def test_a_damaged_database_is_never_replaced_by_an_empty_one(tmp_path, damage):
    store = await open_store(settings_in(tmp_path), Ownership())
    body = (await add(store, body=await large_body(store))).content.path
    await store.close()
    damage(store.folder.database)
    for _ in range(2):
        with pytest.raises(StoreError, match="is damaged"):
            await open_store(settings_in(tmp_path), Ownership())
    assert os.path.exists(body)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1000)])
async def test_a_damaged_body_file_is_noticed(store, damage):
    new = await add(store, body=await large_body(store))
    damage(new.content.path)
    with pytest.raises(StoreError, match="body file"):
        await store.content(new.message.id)


async def test_an_outcome_is_held_until_it_can_be_written_and_new_mail_is_refused(store):
    (row,) = (await add(store)).rows
    await store.writer.run(lambda db: db.execute("PRAGMA busy_timeout = 0"))
    intruder = sqlite3.connect(store.folder.database, isolation_level=None)
    intruder.execute("BEGIN IMMEDIATE")
    row.state, row.finished = State.DELIVERED, NOW
    recorded = store.writer.record(Change(rows=[row]))
    with pytest.raises(StoreError):
        await store.writer.commit(Change([arrival(store)]))
    assert store.writer.fault and not recorded.done()
    intruder.close()
    await recorded
    assert not store.writer.fault and await store.survey() == []


async def test_freed_space_is_given_back(store):
    many = await asyncio.gather(*(add(store, body=b"x" * 200_000) for _ in range(100)))
    await finish(store, State.DELIVERED, *(new.rows[0] for new in many))
    await store.writer.run(lambda db: db.execute("PRAGMA wal_checkpoint(PASSIVE)"))
    assert store.folder.database.stat().st_size > 10_000_000
    await store.give_back_space()
    assert store.folder.database.stat().st_size < 1_000_000
