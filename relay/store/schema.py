"""The tables, as numbered migrations. A released migration never changes; add another."""

import time
from collections.abc import Callable
from typing import Final

from relay.log import log
from relay.store import schema_2
from relay.store.database import Database, StoreError

_FIRST: Final = """
CREATE TABLE messages (
    id {int} PRIMARY KEY, count {int} NOT NULL, sender {text} NOT NULL, class {text} NOT NULL,
    created {real} NOT NULL, expires {real} NOT NULL, size {int} NOT NULL, message_id {text} NOT NULL,
    subject {text} NOT NULL, client {text} NOT NULL, username {text} NOT NULL, tag {text} NOT NULL,
    options {text} NOT NULL
);
-- A message's recipients have the ids from its own to `last`, so they need no index by message.
CREATE TABLE bodies (
    id {int} PRIMARY KEY, last {int} NOT NULL, traits {int} NOT NULL, size {int} NOT NULL,
    file {text} NOT NULL, head {blob} NOT NULL, body {blob} NOT NULL
);
CREATE INDEX bodies_in_files ON bodies (file) WHERE file <> '';
-- Large bodies, where relays share a database and so cannot use files.
CREATE TABLE body_parts (
    file {text} NOT NULL, number {int} NOT NULL, created {real} NOT NULL, data {blob} NOT NULL,
    PRIMARY KEY (file, number)
);
CREATE TABLE recipients (
    id {int} PRIMARY KEY, message {int} NOT NULL, address {text} NOT NULL, lane {text} NOT NULL,
    due {real} NOT NULL, deadline {real} NOT NULL, notify {text} NOT NULL, orcpt {text} NOT NULL,
    state {text} NOT NULL DEFAULT 'queued', attempts {int} NOT NULL DEFAULT 0,
    doubts {int} NOT NULL DEFAULT 0, throttles {int} NOT NULL DEFAULT 0, cause {text} NOT NULL DEFAULT '',
    status {text} NOT NULL DEFAULT '', reply {text} NOT NULL DEFAULT '', host {text} NOT NULL DEFAULT '',
    source {text} NOT NULL DEFAULT '', reason {text} NOT NULL DEFAULT '', finished {real} NOT NULL DEFAULT 0
);
CREATE INDEX recipients_by_lane ON recipients (lane, due) WHERE finished = 0;
CREATE INDEX recipients_by_deadline ON recipients (deadline) WHERE finished = 0;
CREATE INDEX recipients_failed ON recipients (id) WHERE state = 'failed';
-- The usual two events, accepted and delivered, have no detail: the rows above say it all.
CREATE TABLE events (
    id {serial} PRIMARY KEY, time {real} NOT NULL, type {text} NOT NULL, message {int} NOT NULL,
    recipient {int} NOT NULL, detail {text} NOT NULL
);
CREATE INDEX events_by_message ON events (message) WHERE detail <> '';
CREATE TABLE idempotency_keys (
    key {text} PRIMARY KEY, message {int} NOT NULL, last {int} NOT NULL, expires {real} NOT NULL
) {keyed};
CREATE TABLE replace_keys (
    key {text} NOT NULL, recipient {int} NOT NULL, PRIMARY KEY (key, recipient)
) {keyed};
CREATE TABLE suppressions (
    address {text} NOT NULL, reason {text} NOT NULL, sender_domain {text} NOT NULL, expires {real} NOT NULL,
    created {real} NOT NULL, strikes {int} NOT NULL, detail {text} NOT NULL,
    PRIMARY KEY (address, reason, sender_domain)
) {keyed};
-- Small JSON values: what is known of destinations, webhook cursors, MTA-STS policies, secrets.
CREATE TABLE notes (
    kind {text} NOT NULL, name {text} NOT NULL, value {text} NOT NULL, expires {real} NOT NULL,
    PRIMARY KEY (kind, name)
) {keyed};
-- Mail that was caught instead of sent: whole messages, not dot-stuffed.
CREATE TABLE captured (
    id {serial} PRIMARY KEY, time {real} NOT NULL, message {int} NOT NULL, sender {text} NOT NULL,
    recipients {text} NOT NULL, raw {blob} NOT NULL
);
-- Who does what, where relays share a database.
CREATE TABLE nodes (
    number {int} PRIMARY KEY, token {text} NOT NULL, name {text} NOT NULL, expires {real} NOT NULL
);
CREATE TABLE wishes (id {serial} PRIMARY KEY, recipient {int} NOT NULL, action {text} NOT NULL);
CREATE TABLE leases (name {text} PRIMARY KEY, token {text} NOT NULL) {keyed}
"""
_SECOND: Final = """
-- A row changes only from the version that was read.
ALTER TABLE recipients ADD COLUMN version {int} NOT NULL DEFAULT 0;
ALTER TABLE recipients ADD COLUMN resent_as {int} NOT NULL DEFAULT 0;
ALTER TABLE recipients ADD COLUMN site {text} NOT NULL DEFAULT '';
ALTER TABLE recipients ADD COLUMN tls {text} NOT NULL DEFAULT '';
ALTER TABLE recipients ADD COLUMN duration {real} NOT NULL DEFAULT 0;
ALTER TABLE recipients ADD COLUMN alias {text} NOT NULL DEFAULT '';
CREATE INDEX recipients_by_alias ON recipients (alias) WHERE alias <> '';
CREATE INDEX recipients_held ON recipients (id) WHERE state = 'held';
ALTER TABLE bodies ADD COLUMN checksum {int} NOT NULL DEFAULT 0;
ALTER TABLE bodies ADD COLUMN file_checksum {int} NOT NULL DEFAULT 0;
ALTER TABLE idempotency_keys ADD COLUMN fingerprint {text} NOT NULL DEFAULT '';
ALTER TABLE captured ADD COLUMN subject {text} NOT NULL DEFAULT '';
UPDATE captured SET subject = COALESCE((SELECT subject FROM messages WHERE id = captured.message), '');
ALTER TABLE wishes RENAME TO pending_actions;
CREATE INDEX pending_actions_by_recipient ON pending_actions (recipient);
-- Where relays share a database: which commits were made, in case an answer is lost.
CREATE TABLE receipts (
    session {int} NOT NULL, number {int} NOT NULL, made {int} NOT NULL, written {int} NOT NULL,
    PRIMARY KEY (session, number)
) {keyed};
-- What providers call the messages that they took, for routes with feedback.
CREATE TABLE provider_ids (name {text} NOT NULL, message {int} NOT NULL, PRIMARY KEY (name, message)) {keyed};
-- The feedback that has been counted, so that a repeat is not.
CREATE TABLE notice_keys (
    message {int} NOT NULL, name {text} NOT NULL, created {real} NOT NULL, PRIMARY KEY (message, name)
) {keyed};
-- Sums of events, which outlast them. Several rows may be alike, until their period is next folded.
CREATE TABLE rollups (
    span {int} NOT NULL, cut {int} NOT NULL, start {int} NOT NULL, username {text} NOT NULL,
    number {int} NOT NULL, site {text}, class {text}, sender_domain {text}, tag {text}, source {text},
    cause {text}, accepted {int} NOT NULL,
    delivered {int} NOT NULL, deferred {int} NOT NULL, failed {int} NOT NULL, cancelled {int} NOT NULL,
    bounced {int} NOT NULL, complained {int} NOT NULL, unsubscribed {int} NOT NULL, waits {text} NOT NULL,
    PRIMARY KEY (span, cut, start, username, number)
) {keyed};
-- Users and domains, as JSON. One that was removed keeps an empty value, so that other relays learn of it.
CREATE TABLE records (
    kind {text} NOT NULL, name {text} NOT NULL, version {int} NOT NULL, value {text} NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE INDEX records_by_version ON records (version);
CREATE INDEX suppressions_by_sender ON suppressions (sender_domain) WHERE sender_domain <> '';
-- A relay of schema 1 that is still running cannot renew its lease now, so it stops sending.
ALTER TABLE nodes RENAME TO relays
"""

Step = str | Callable[[Database], None]
Migration = tuple[Step, ...]
MIGRATIONS: Final[tuple[Migration, ...]] = ((_FIRST,), (_SECOND, schema_2.rename_notes))


def version(db: Database) -> int:
    db.execute("CREATE TABLE IF NOT EXISTS schema_version (version {int} NOT NULL)".format_map(db.types))
    return db.value("SELECT max(version) FROM schema_version") or 0


def migrate(db: Database, migrations: tuple[Migration, ...] = MIGRATIONS) -> None:
    """Bring the schema up to date. Run it in a transaction."""
    db.take_turns("schema")
    found = version(db)
    if found > len(migrations):
        raise StoreError(
            f"the queue has schema {found}, from a newer relay; this one reads up to {len(migrations)}."
            " Upgrade the relay. The queue is untouched"
        )
    for number, steps in enumerate(migrations[found:], found + 1):
        began = time.monotonic()
        for done, step in enumerate(steps):
            if found:
                log.info("store.migrating", to_schema=number, step=f"{done + 1} of {len(steps)}")
            if isinstance(step, str):
                for statement in step.format_map(db.types).split(";\n"):
                    db.execute(statement)
            else:
                step(db)
        db.execute("INSERT INTO schema_version VALUES (?)", [number])
        if found:
            log.info("store.migrated", schema=number, seconds=round(time.monotonic() - began, 3))
