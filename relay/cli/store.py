"""`relay store copy`."""

import asyncio
import sys
from functools import partial

import click

from relay.admin.operations import catalog
from relay.admin.operations.requests import Rekey
from relay.cli import output
from relay.cli.link import Link
from relay.config.errors import SettingsError
from relay.config.load import load_settings
from relay.store.folder import DataFolder
from relay.store.opening import require_psycopg


@click.group()
def store() -> None:
    """Move a queue from SQLite to PostgreSQL, or change its key."""


@store.command()
def copy() -> None:
    """Copy the stopped SQLite queue in data_dir into the empty database at store.url."""
    settings = load_settings(output.config_path())
    if settings.store.url is None:
        raise SettingsError("store.url", "must name the PostgreSQL database to copy into")
    require_psycopg()
    from relay.store.copying import copy_to_postgres
    from relay.users.sealing import Sealer, sealed_for_postgres

    context = click.get_current_context()

    def tell(table: str, rows: int) -> None:
        with context.scope(cleanup=False):  # This runs on the database's thread.
            output.report({"table": table, "rows": rows}, f"{table}: {rows:,}")

    convert = partial(sealed_for_postgres, Sealer(settings.store.key))
    asyncio.run(copy_to_postgres(DataFolder(settings.data_dir), settings.store.url, tell, convert))
    output.note("The queue is in PostgreSQL now. Start the relay with these same settings.")


@store.command()
def rekey() -> None:
    """Encrypt the stored keys with a new store.key. Give the old key at the prompt or on standard input."""
    old = click.prompt("The old key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()
    if not old.strip():
        raise click.UsageError("give the old key on standard input")
    done = Link().call(catalog.REKEY, Rekey(old_key=old))
    left = f" {done.unreadable:,} have yet another key; run this again with it." if done.unreadable else ""
    output.report(done, f"Encrypted {output.counted(done.changed, 'record')} with the new key.{left}")
