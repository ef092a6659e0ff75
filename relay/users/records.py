"""What the store keeps about users and domains. A record never changes; a newer one takes its place."""

import hashlib
from typing import Any, Final, NamedTuple

import msgspec

from relay.core.model import EventType
from relay.log import log
from relay.store.change import StoredRecord


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    name: str  # A domain's own name, and otherwise a user's.


class Token(msgspec.Struct, frozen=True, gc=False):
    id: str
    digest: bytes
    created: float
    label: str = ""


class Account(Record, frozen=True, kw_only=True):
    """A user that is not in the settings file."""

    id: str  # Tells it from a former user of the same name.
    created: float
    settings: dict[str, Any] = {}  # As a `[users.NAME]` table would have them.
    tokens: tuple[Token, ...] = ()
    is_remade: bool = False  # A removed user had its name.


class Suspension(Record, frozen=True, kw_only=True):
    since: float
    reason: str


class UserWebhook(Record, frozen=True, kw_only=True):
    url: str
    sealed_secret: bytes
    after: int  # The id of the last event from before the user had a webhook.
    events: tuple[EventType, ...] = ()


class DomainKey(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    selector: str
    record: str  # The value of its TXT record.
    sealed: bytes  # The private key.
    published: bool = False
    replaced: float = 0.0  # When a newer key was first found published.


class Domain(Record, frozen=True, kw_only=True):
    user: str = ""  # Empty if it is the operator's own.
    created: float
    changed: float  # It is checked often just after a change, since that is when people edit their DNS.
    keys: tuple[DomainKey, ...]  # Oldest first.
    return_path: str = ""
    published: tuple[str, ...] = ()  # The purposes of those of its other records that were found.

    @property
    def verified(self) -> bool:
        return any(key.published for key in self.keys)


class Removal(NamedTuple):
    kind: type[Record]
    name: str


KINDS: Final[dict[str, type[Record]]] = {
    "user": Account, "suspension": Suspension, "webhook": UserWebhook, "domain": Domain,
}  # fmt: skip
_KIND_NAMES: Final = {kind: name for name, kind in KINDS.items()}


def digest_of(token: bytes) -> bytes:
    """A token has 256 random bits, so a quick hash keeps it as safe as a slow one would."""
    return hashlib.sha256(token).digest()


def to_stored(version: int, one: Record | Removal) -> StoredRecord:
    if isinstance(one, Removal):
        return StoredRecord(_KIND_NAMES[one.kind], one.name, version, "")
    return StoredRecord(_KIND_NAMES[type(one)], one.name, version, msgspec.json.encode(one).decode())


def from_stored(stored: StoredRecord) -> Record | Removal:
    """A damaged record harms only itself. It counts as removed, so the mail that depends on it waits."""
    kind = KINDS[stored.kind]
    try:
        if stored.value:
            return msgspec.json.decode(stored.value, type=kind)
    except msgspec.DecodeError as error:
        log.error("users.damaged_record", kind=stored.kind, name=stored.name, error=str(error))
        if kind is Suspension:
            return Suspension(name=stored.name, since=0.0, reason="its record is damaged")
    return Removal(kind, stored.name)
