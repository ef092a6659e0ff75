"""Changing `store.key`, and when the store may be given a new secret."""

from http import HTTPStatus

from relay.admin.operations.problems import Problem
from relay.admin.operations.requests import Rekey
from relay.admin.operations.results import Rekeyed
from relay.config.values import Secret
from relay.store.store import Store
from relay.users.sealing import Sealer
from relay.users.users import Users


def sealer_for_new_secret(users: Users, store: Store) -> Sealer:
    sealer = users.keyring.sealer
    if sealer.fault:
        raise Problem(HTTPStatus.CONFLICT, sealer.fault)
    if store.ownership.shared and not sealer.is_set:
        advice = "set it on every relay, to a secret such as `openssl rand -base64 32` gives"
        raise Problem(HTTPStatus.CONFLICT, f"PostgreSQL holds keys only if store.key encrypts them; {advice}")
    return sealer


async def rekey(users: Users, store: Store, request: Rekey) -> Rekeyed:
    users.reconfigured()  # The key's file may have changed since it was read.
    new = sealer_for_new_secret(users, store)
    await users.directory.catch_up()
    old = Sealer(Secret(request.old_key))
    if old.derive(b"") == new.derive(b""):
        raise Problem(HTTPStatus.CONFLICT, "that is the key in force; put the new one in store.key first")
    changed, left = await users.reseal(old), users.sealed_by_another(new)
    if left and not changed:
        raise Problem(HTTPStatus.CONFLICT, "that key decrypts nothing in the store, so nothing was changed")
    return Rekeyed(changed, len(left))
