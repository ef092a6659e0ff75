"""A stored message as one host gets it: rewritten for the route, repaired for the host, and signed last."""

import asyncio
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from relay.caching import Recent
from relay.clock import Clock
from relay.config.settings import Route
from relay.core.bounces.provider_ids import ECHO_FIELDS
from relay.core.mime import reencoding
from relay.core.mime.canonical import body_hash
from relay.core.mime.header_edits import fitted, rewrite_from, set_fields, without_matching
from relay.core.mime.header_encoding import custom_field
from relay.core.mime.headers import LONGEST_FROM, field_value, field_values
from relay.core.mime.mailboxes import entries
from relay.core.mime.wire import BLOCK_SIZE, blocks, has_long_line, is_utf8
from relay.core.model import Content, Message, Trait
from relay.delivery import dkim

_MOST_KEPT: Final = 256
_MOST_KEPT_BYTES: Final = 8 << 20
_LARGEST_LIGHT_HEAD: Final = 1 << 15
# Arithmetic on an IntFlag takes longer than all the rest of `prepare`, for most mail.
_EIGHT_BIT_BODY: Final = int(Trait.EIGHT_BIT_BODY)
_LONG_LINES: Final = int(Trait.LONG_LINES)
# SES's public, FIPS, dual-stack and VPC endpoints, and those of its Mail Manager.
_SES_HOST: Final = re.compile(
    r"(?:^|\.)(?:email-smtp(?:-fips)?\.[a-z0-9-]+|mail-manager-smtp)\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)\.?$"
)
_REPLACED_BY_SES: Final = (b"date", b"message-id")

# Takes a message, its final head, and whether a route has rewritten its From. Raises UnusableKey.
SignersFor = Callable[[Message, bytes, bool], Sequence[dkim.Signer]]


class Capabilities(NamedTuple):
    """What the receiving host offers."""

    eight_bit: bool  # 8BITMIME.
    utf8: bool  # SMTPUTF8.


class Outgoing(msgspec.Struct):
    content: Content
    size: int
    eight_bit: bool  # Declare BODY=8BITMIME.
    utf8: bool  # Declare SMTPUTF8 for the head's sake; the envelope may need it regardless.
    release: Callable[[], None] | None = None

    def discard(self) -> None:
        """Call this on the event loop once it is sent. A temporary body file goes with its last user."""
        release, self.release = self.release, None
        if release:
            release()


class _Repairs(NamedTuple):
    """What one host needs done to one message."""

    ascii_head: bool
    ascii_body: bool
    long_lines: bool


_NO_REPAIRS: Final = _Repairs(False, False, False)


def _has_international_author(head: bytes) -> bool:
    """Only a local part counts, since a domain has an ASCII form."""
    value = b",".join(
        value for name in (b"from", b"sender", b"reply-to") for value in field_values(head, name)
    )
    if value.isascii() or len(value) > LONGEST_FROM:
        return False
    return any(not entry.address.rpartition(b"@")[0].isascii() for entry in entries(value))


def _worth_using(offer: Capabilities, head: bytes, international: bool) -> Capabilities:
    """The offer without SMTPUTF8, unless an address needs it.

    A receiver that has been asked for SMTPUTF8 must bounce the message if its own next hop lacks it
    (RFC 6531 §3.2). An author's address counts like the envelope's: encoded, it would take no replies.
    """
    if international or not offer.utf8 or head.isascii() or _has_international_author(head):
        return offer
    return offer._replace(utf8=False)


def _repairs(head: bytes, traits: int, offer: Capabilities) -> _Repairs:
    if not traits and head.isascii():
        return _NO_REPAIRS
    repairs = _Repairs(
        # Bytes in an unknown charset gain nothing from SMTPUTF8, and are left for a reader to guess at.
        ascii_head=not (head.isascii() or (offer.utf8 if is_utf8([head]) else offer.eight_bit)),
        ascii_body=bool(traits & _EIGHT_BIT_BODY) and not offer.eight_bit,
        long_lines=bool(traits & _LONG_LINES),
    )
    return repairs if any(repairs) and field_value(head, b"dkim-signature") is None else _NO_REPAIRS


def _outgoing(content: Content, offer: Capabilities) -> Outgoing:
    head = content.head
    size = len(head) + 2 + (len(content.body) or content.body_size)
    if head.isascii():
        return Outgoing(content, size, offer.eight_bit and content.traits & _EIGHT_BIT_BODY != 0, False)
    return Outgoing(content, size, offer.eight_bit, offer.utf8 and is_utf8([head]))


def _echoed_field(route: Route) -> str:
    return ECHO_FIELDS[route.feedback.provider].lower() if route.feedback else ""


def _route_fields(route: Route) -> bytes:
    """Without the field that its provider echoes, which `stamps` has set already."""
    whole = {name: custom_field(name, text) for name, text in route.headers.items()}
    return b"".join(text for name, text in whole.items() if name.lower() != _echoed_field(route))


def _new_from(message: Message, route: Route) -> str | None:
    """Providers that refuse a null sender also refuse our reports' From, which is no address of theirs."""
    is_our_report = message.options.is_report and not (message.client or message.options.is_copy)
    return route.rewrite_from or (route.bounce_sender if is_our_report else None)


def _replaced_fields(route: Route | None) -> tuple[bytes, ...]:
    """The fields that the route's provider overwrites, which would break a signature that covered them."""
    is_ses = route and any(_SES_HOST.search(host.endpoint.host.lower()) for host in route.hosts)
    return _REPLACED_BY_SES if is_ses else ()


def _rewritten(message: Message, head: bytes, route: Route) -> bytes:
    if address := _new_from(message, route):
        head = rewrite_from(head, address)
    if route.remove_headers:
        head = without_matching(
            head, lambda name: name in route.remove_headers and name != _echoed_field(route)
        )
    if route.headers:
        head = set_fields(head, _route_fields(route))
    return head


def _pieces(content: Content) -> Iterator[bytes]:
    if not content.path:
        yield from blocks(content.body)
        return
    with open(content.path, "rb", buffering=0) as file:
        yield from iter(partial(file.read, BLOCK_SIZE), b"")


def _remove(path: str) -> None:
    with suppress(OSError):  # Start-up clears what is left.
        os.unlink(path)


def _repaired_file(content: Content, eight_bit: bool, folder: Path) -> Content:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(content.path, "rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as body:
        head, pieces = reencoding.repair(content.head, body, eight_bit=eight_bit)
        descriptor, path = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as target:
                traits = _written(pieces, target.write)
                return Content(head, b"", path, target.tell(), traits)
        except BaseException:
            _remove(path)
            raise


def _written(pieces: Iterable[bytes], write: Callable[[bytes], object]) -> int:
    """Returns the traits that remain, as they do in a signed part."""
    traits = 0
    for piece in pieces:
        traits |= (0 if piece.isascii() else _EIGHT_BIT_BODY) | (_LONG_LINES if has_long_line(piece) else 0)
        write(piece)
    return traits


def _repaired(content: Content, repairs: _Repairs, folder: Path) -> Content:
    if repairs.ascii_body or repairs.long_lines:
        if content.path:
            content = _repaired_file(content, not repairs.ascii_body, folder)
        else:
            head, pieces = reencoding.repair(content.head, content.body, eight_bit=not repairs.ascii_body)
            body: list[bytes] = []
            traits = _written(pieces, body.append)
            content = Content(head, b"".join(body), "", sum(map(len, body)), traits)
    return msgspec.structs.replace(content, head=fitted(content.head, ascii_only=repairs.ascii_head))


def _finished(
    stored: Content,
    repairs: _Repairs,
    signers: Sequence[dkim.Signer],
    left_out: Sequence[bytes],
    now: float,
    folder: Path,
    hashed: list[bytes],
) -> Content:
    """`hashed` holds the body's hash, once any copy of the message has needed it."""
    if stored.path and os.stat(stored.path).st_size != stored.body_size:  # Repaired, it would look whole.
        raise OSError(f"the body file {stored.path} is cut short")
    content = _repaired(stored, repairs, folder) if any(repairs) else stored
    if not signers:
        return content
    try:
        if not hashed:
            hashed.append(body_hash(_pieces(content)))
        head = dkim.signed(content.head, hashed[0], signers, now, left_out)
    except BaseException:
        if content.path != stored.path:
            _remove(content.path)
        raise
    return msgspec.structs.replace(content, head=head)


class _Job(msgspec.Struct, eq=False):
    """Work that every delivery of one message to like hosts shares."""

    key: Hashable
    result: asyncio.Future[Content]
    stored_path: str
    users: int = 0


class _Jobs:
    """Jobs in use, and a few finished ones. A temporary file is kept only while it is in use."""

    def __init__(self) -> None:
        self._in_use: dict[Hashable, _Job] = {}
        self._kept: dict[Hashable, Content] = {}
        self._kept_bytes = 0

    def kept(self, key: Hashable) -> Content | None:
        return self._kept.get(key)

    def join(self, key: Hashable, stored_path: str, start: Callable[[], asyncio.Future[Content]]) -> _Job:
        job = self._in_use.get(key)
        if job is None:
            job = self._in_use[key] = _Job(key, start(), stored_path)
        job.users += 1
        return job

    def leave(self, job: _Job) -> None:
        if not job.result.done():  # Its user was cancelled, but a thread cannot be.
            job.result.add_done_callback(lambda _: self.leave(job))
            return
        job.users -= 1
        if job.users:
            return
        del self._in_use[job.key]
        if job.result.cancelled() or job.result.exception():
            return
        content = job.result.result()
        if content.path != job.stored_path:
            _remove(content.path)
        else:
            self._keep(job.key, content)

    def _keep(self, key: Hashable, content: Content) -> None:
        self._kept[key] = content
        self._kept_bytes += len(content.head) + len(content.body)
        while len(self._kept) > _MOST_KEPT or self._kept_bytes > _MOST_KEPT_BYTES:
            oldest = self._kept.pop(next(iter(self._kept)))
            self._kept_bytes -= len(oldest.head) + len(oldest.body)


class Preparer:
    def __init__(self, signers_for: SignersFor, clock: Clock, scratch_dir: Path) -> None:
        """Start-up must empty `scratch_dir`."""
        self._signers_for = signers_for
        self._clock = clock
        self._scratch_dir = scratch_dir
        self._jobs = _Jobs()
        self._hashes = Recent[Hashable, list[bytes]](_MOST_KEPT)
        # Separate, so that small mail never waits for large. Threads start on demand and end with us.
        self._light = ThreadPoolExecutor(2, "prepare")
        self._heavy = ThreadPoolExecutor(1, "prepare-large")

    async def prepare(
        self,
        message: Message,
        content: Content,
        offer: Capabilities,
        route: Route | None,
        *,
        international: bool = False,
    ) -> Outgoing:
        """Raises OSError or ValueError if a key or a file cannot be used. Discard the result after use.

        `international` says that the sender or a recipient in the envelope is not ASCII.
        """
        if route:
            content = msgspec.structs.replace(content, head=_rewritten(message, content.head, route))
        head = content.head
        offer = _worth_using(offer, head, international)
        repairs = _repairs(head, content.traits, offer)
        signers = self._signers_for(message, head, bool(route and route.rewrite_from))
        if repairs is _NO_REPAIRS and not signers:
            return _outgoing(content, offer)
        left_out = _replaced_fields(route)
        is_heavy = content.path or len(head) > _LARGEST_LIGHT_HEAD
        hashed: list[bytes] = []
        if message.count > 1 and repairs is _NO_REPAIRS:  # Copies with stamps of their own share a body.
            body = (message.id, content.path, content.body_size)
            hashed = self._hashes.put(body, self._hashes.get(body, hashed))
        start = partial(
            asyncio.get_running_loop().run_in_executor,
            self._heavy if is_heavy else self._light,
            partial(
                _finished, content, repairs, signers, left_out, self._clock.now(), self._scratch_dir, hashed
            ),
        )
        if message.count == 1 and not content.path:  # Nothing to share, nothing to clean up.
            return _outgoing(await start(), offer)
        key = (message.id, head, content.path, repairs, tuple(signers), left_out)
        if kept := self._jobs.kept(key):
            return _outgoing(kept, offer)
        job = self._jobs.join(key, content.path, start)
        try:
            outgoing = _outgoing(await asyncio.shield(job.result), offer)
        except BaseException:
            self._jobs.leave(job)
            raise
        if outgoing.content.path == content.path:
            self._jobs.leave(job)
        else:
            outgoing.release = partial(self._jobs.leave, job)
        return outgoing
