"""Encrypting the private keys and webhook secrets that the store holds, with `store.key`."""

import hmac
import os
from typing import Final

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from msgspec.structs import replace

from relay.config.values import MissingSecret, Secret
from relay.store.change import StoredRecord
from relay.store.database import StoreError
from relay.users.records import Domain, Record, UserWebhook, from_stored, to_stored

_NONCE_SIZE: Final = 12
_NO_KEY: Final = bytes(32)


class CannotOpen(ValueError):
    """Its text says why, and names no file, since a user may be shown it."""


class Sealer:
    """AES-256-GCM. A secret is bound to its record's name, so it cannot be moved to another.

    Without `store.key` the key is all zeros. That hides nothing, but damage is still detected.
    """

    def __init__(self, setting: Secret | None) -> None:
        self.is_set, self.fault = setting is not None, ""
        self._key = _NO_KEY
        try:
            if setting:
                setting = Secret(file=setting.file) if setting.file else setting  # It is read afresh.
                # The derivation is slow because someone may choose a short phrase.
                self._key = Scrypt(b"relay store.key", 32, 2**14, 8, 1).derive(setting.reveal().encode())
        except MissingSecret as error:
            self.fault = f"store.key cannot be read: {error}"
        self._cipher = AESGCM(self._key)

    def seal(self, name: str, secret: bytes) -> bytes:
        assert not self.fault
        nonce = os.urandom(_NONCE_SIZE)
        return nonce + self._cipher.encrypt(nonce, secret, name.encode())

    def open(self, name: str, sealed: bytes) -> bytes:
        """Raises CannotOpen."""
        try:
            return self._cipher.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], name.encode())
        except (InvalidTag, ValueError):
            state = "cannot be read" if self.fault else "does not decrypt it" if self.is_set else "is not set"
            raise CannotOpen(f"it is encrypted, and store.key {state}") from None

    def opens(self, name: str, sealed: bytes) -> bool:
        try:
            self.open(name, sealed)
        except CannotOpen:
            return False
        return True

    def derive(self, purpose: bytes) -> bytes:
        """A secret that every relay with this key can work out, so that none needs to store it."""
        return hmac.digest(self._key, purpose, "sha256")


UNSEALED: Final = Sealer(None)


def secrets_of(record: Record) -> list[bytes]:
    if isinstance(record, Domain):
        return [key.sealed for key in record.keys]
    return [record.sealed_secret] if isinstance(record, UserWebhook) else []


def resealed(record: Record, old: Sealer, new: Sealer) -> Record:
    """The record with each secret that `old` opens sealed by `new` instead."""

    def again(sealed: bytes) -> bytes:
        try:
            return new.seal(record.name, old.open(record.name, sealed))
        except CannotOpen:
            return sealed

    if isinstance(record, Domain):
        return replace(record, keys=tuple(replace(key, sealed=again(key.sealed)) for key in record.keys))
    if isinstance(record, UserWebhook):
        return replace(record, sealed_secret=again(record.sealed_secret))
    return record


def sealed_for_postgres(sealer: Sealer, stored: StoredRecord) -> StoredRecord:
    """For a copy out of SQLite, which may hold secrets that are not encrypted. Raises StoreError."""
    record = from_stored(stored)
    if not (isinstance(record, Record) and secrets_of(record)):
        return stored
    if sealer.fault or not sealer.is_set:
        raise StoreError(
            sealer.fault or "the queue has keys, and PostgreSQL holds them only with store.key set"
        )
    return to_stored(stored.version, resealed(record, UNSEALED, sealer))
