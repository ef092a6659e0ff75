"""A message on its way in. A small one stays in memory; a large body is streamed into a file."""

import asyncio
from pathlib import Path
from typing import Final

from relay.config.settings import Limits
from relay.core.mime.incoming import WireReader, split_head, traits_of, wide_encoding
from relay.core.model import Content
from relay.core.refused import Refused
from relay.intake.budget import MemoryBudget
from relay.log import log
from relay.store.bodies import LARGEST_INLINE
from relay.store.files import BodyFiles, Checksum, remove

_BLOCK: Final = 1024 * 1024
_OWN_SHARE: Final = 32 * 1024  # A draft may hold this much even when the budget is spent.
_LOOK_AHEAD: Final = 2048  # Past the header, to tell that the next line is no field.
NO_SPACE: Final = (452, "4.3.1", "The relay is short of disk space; try again later")


def too_large(limits: Limits) -> Refused:
    return Refused(552, "5.3.4", f"The message is larger than the limit of {limits.message_size} bytes")


def _head_too_large(limits: Limits) -> Refused:
    return Refused(552, "5.3.4", f"The header fields are larger than the limit of {limits.header_size} bytes")


class Draft:
    """After a limit or a fault it keeps reading, but keeps nothing, and `finish` says why.

    The body's file is begun only when the body is sure to be too large to be stored inline. Bytes that
    must leave memory before then, and a large header, wait in a scratch file.
    """

    __slots__ = (
        "_body_size", "_budget", "_checksum", "_eight_bit", "_files", "_head", "_held", "_limits",
        "_path", "_pieces", "_refusal", "_scratch", "reader", "size",
    )  # fmt: skip

    def __init__(self, files: BodyFiles, limits: Limits, budget: MemoryBudget, *, stuffed: bool) -> None:
        self._files, self._limits, self._budget = files, limits, budget
        self.reader = WireReader(stuffed=stuffed)
        self._pieces: list[bytes] = []
        self._held = 0
        self.size = -2  # The reader starts with a line break of its own.
        self._head: bytes | None = None
        self._path = self._scratch = ""
        self._checksum: Checksum | None = None  # Of the file at `_path`.
        self._body_size = 0
        self._eight_bit = False
        self._refusal: Refused | None = None

    @property
    def is_refused(self) -> bool:
        return self._refusal is not None

    @property
    def is_full(self) -> bool:
        """Whether to `spill` before adding more."""
        return self._held > _OWN_SHARE and (self._held > _BLOCK or self._budget.is_spent)

    def add(self, chunk: bytes) -> None:
        self._keep(self.reader.feed(chunk))

    async def spill(self) -> None:
        """Move what is in memory to disk."""
        try:
            if self._head is not None:
                await self._write_body()
            elif self.size <= self._limits.header_size + _LOOK_AHEAD + LARGEST_INLINE:
                await self._write_scratch(self._take())
            else:
                await self._begin_body()
        except OSError as error:
            self._refuse_for(error)
        await self._budget.wait_for_disk()

    async def feed_whole(self, message: bytes) -> None:
        for start in range(0, len(message), _BLOCK):
            self.add(message[start : start + _BLOCK])
            if self.is_full:
                await self.spill()

    async def finish(self) -> Content:
        """Raises Refused. The caller now owns the body's file, if there is one, which is not yet synced."""
        if self.reader.rest is None:
            self._keep(self.reader.finish())
        try:
            if self._scratch:
                async with self._budget.reading_back:
                    await self._read_scratch()
            if self._head is None:
                self._split(whole=True)
            if self._path or self._held > LARGEST_INLINE:
                await self._write_body()
        except OSError as error:
            self._refuse_for(error)
        if self._refusal:
            raise self._refusal
        assert self._head is not None
        body, path, self._path = b"".join(self._take()), self._path, ""
        traits = traits_of(eight_bit=self._eight_bit or not body.isascii(), long_lines=self.reader.long_lines)
        checksum = self._checksum.value if self._checksum else 0
        return Content(self._head, body, path, self._body_size + len(body), traits, checksum)

    def discard(self) -> None:
        self._take()
        if self._path or self._scratch:
            remove(self._path, self._scratch)
        self._path = self._scratch = ""

    def _hold(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._held += len(piece)
        self._budget.held += len(piece)

    def _take(self) -> list[bytes]:
        self._budget.held -= self._held
        pieces, self._pieces, self._held = self._pieces, [], 0
        return pieces

    def _keep(self, piece: bytes) -> None:
        self.size += len(piece)
        if self._refusal:
            return
        self._hold(piece)
        if self.size > self._limits.message_size:
            self._refuse(too_large(self._limits))

    def _refuse(self, refusal: Refused) -> None:
        self._refusal = self._refusal or refusal
        self.discard()

    def _refuse_for(self, error: OSError) -> None:
        log.error("store.cannot_write", file=self._path or self._scratch, error=error.strerror)
        self._refuse(Refused(*NO_SPACE))

    def _split(self, *, whole: bool) -> None:
        """Either the head is found, or the message is refused."""
        parts = split_head(b"".join(self._take()), whole=whole)
        if parts is None or len(parts[0]) > self._limits.header_size:
            self._refuse(_head_too_large(self._limits))
        elif not parts[0] and wide_encoding(parts[1]):  # Its header, Bcc and all, would be sent as text.
            self._refuse(Refused(554, "5.6.0", "The message is in UTF-16 or UTF-32; send it in UTF-8"))
        else:
            self._head = parts[0]
            self._hold(parts[1])

    async def _begin_body(self) -> None:
        with self._budget.writing(self._held):
            async with self._budget.reading_back:
                if self._scratch:
                    await self._read_scratch()
                self._split(whole=False)
                if self._head and len(self._head) > _OWN_SHARE:
                    await self._write_scratch([self._head])
                    self._head = b""
                if not self._refusal:
                    await self._write_body()

    async def _write_body(self) -> None:
        self._body_size += self._held
        self._eight_bit = self._eight_bit or not all(piece.isascii() for piece in self._pieces)
        if not self._path:
            self._path, self._checksum = self._files.create(), Checksum()
        await self._append(self._path, self._take(), self._checksum)

    async def _write_scratch(self, pieces: list[bytes]) -> None:
        self._scratch = self._scratch or self._files.create()
        await self._append(self._scratch, pieces)

    async def _read_scratch(self) -> None:
        """It holds the start of the message or, once that has been split, the head."""
        data = await asyncio.to_thread(Path(self._scratch).read_bytes)
        remove(self._scratch)
        self._scratch = ""
        if self._head is not None:
            self._head = data
        else:
            for piece in (data, *self._take()):
                self._hold(piece)

    async def _append(self, path: str, pieces: list[bytes], checksum: Checksum | None = None) -> None:
        with self._budget.writing(sum(map(len, pieces))):
            await self._files.append(path, pieces, checksum)
