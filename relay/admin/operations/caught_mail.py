"""Mail that `--dev` or `only_to` caught instead of sending it."""

import asyncio
from http import HTTPStatus

from relay.admin.operations.long_poll import LongPolls
from relay.admin.operations.opened_mail import attached_files, opened, unopened
from relay.admin.operations.problems import Problem, parsed, whole_number
from relay.admin.operations.requests import GetAttachment, ListCaptured, ShowCaptured
from relay.admin.operations.results import Captured, CapturedMail, File
from relay.core.address import parse_address, without_name
from relay.store.captured import Caught
from relay.store.store import Store


class CaughtMail:
    def __init__(self, store: Store, polls: LongPolls) -> None:
        self._store, self._polls = store, polls

    async def list(self, request: ListCaptured) -> Captured:
        after, before = whole_number(request.after, "after"), whole_number(request.before, "before")
        to, text = _recipient_pattern(request.to.strip()), without_name(request.search)
        found = await self._polls.until(
            lambda: self._store.find_captured(
                to=to, subject=request.subject, text=text, after=after, before=before, limit=request.limit
            ),
            bool,
            request.wait,
        )
        if not request.bodies:
            return Captured([*map(unopened, found)])
        raws = await self._store.read_captured([one.id for one in found])
        return Captured(
            await asyncio.to_thread(lambda: [opened(one, raws[one.id]) for one in found if one.id in raws])
        )

    async def show(self, request: ShowCaptured) -> CapturedMail:
        mail = await asyncio.to_thread(opened, *await self._read(request))
        mail.raw = None
        return mail

    async def raw(self, request: ShowCaptured) -> File:
        caught, raw = await self._read(request)
        return File(f"{caught.id}.eml", "message/rfc822", raw)

    async def attachment(self, request: GetAttachment) -> File:
        files = await asyncio.to_thread(attached_files, *await self._read(request))
        if request.index >= len(files):
            text = f"there is no attachment {request.index}; the mail has {len(files)}, counted from 0"
            raise Problem(HTTPStatus.NOT_FOUND, text)
        return files[request.index]

    async def _read(self, request: ShowCaptured) -> tuple[Caught, bytes]:
        number = whole_number(request.id, "id")
        found = await self._store.find_captured(after=number - 1, before=number + 1)
        raws = await self._store.read_captured([number])
        if not (found and raws):
            raise Problem(HTTPStatus.NOT_FOUND, f"there is no caught mail {number}")
        return found[0], raws[number]


def _recipient_pattern(text: str) -> str:
    """A whole address finds only itself, so that a test of ana@ never gets the mail of joana@."""
    local, _, domain = text.rpartition("@")
    if local and domain and "*" not in text:
        return parsed(parse_address, text, "to (in a URL, + is written %2B)")
    if "*" in text or not text:
        return text
    return f"{text}*" if local else f"*{text}*"
