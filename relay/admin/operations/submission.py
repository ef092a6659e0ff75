"""A message given as fields, through the same admission as SMTP's."""

import asyncio
from http import HTTPStatus
from operator import attrgetter
from typing import Final

import msgspec

from relay.admin.operations.caller import ADMIN, Caller
from relay.admin.operations.problems import Problem, invalid
from relay.admin.operations.requests import Submission
from relay.admin.operations.results import Refusal, Submitted
from relay.config.settings import Limits
from relay.core.ids import queue_id
from relay.core.mime.compose import Attachment, compose, least_size, mailbox
from relay.core.model import Content
from relay.core.refused import Refused
from relay.intake.admission import Admission, KeyReused
from relay.intake.draft import too_large
from relay.intake.envelope import Client, Envelope
from relay.intake.permissions import NotAllowed
from relay.store.files import remove
from relay.users.directory import Directory

LARGE: Final = 256 * 1024  # More than this is decoded or composed off the event loop.
_HEADER_WEIGHT: Final = 20  # A character of a header takes about as long to encode as so many of a body.
_STATUSES: Final = {
    "5.3.4": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "4.7.1": HTTPStatus.TOO_MANY_REQUESTS,
    "4.5.3": HTTPStatus.UNPROCESSABLE_ENTITY,  # Too many recipients after aliases: waiting would not help.
}
_STEERING: Final = {
    "mail_class": "X-Relay-Class",
    "lifetime": "X-Relay-Lifetime",
    "send_at": "X-Relay-Send-At",
    "idempotency_key": "X-Relay-Idempotency-Key",
    "replace_key": "X-Relay-Replace-Key",
    "tag": "X-Relay-Tag",
}
_PARTS: Final = ("reply_to", "subject", "text", "html", "headers", "attachments")
_parts_of: Final = attrgetter(*_PARTS)


async def submit(
    admission: Admission, directory: Directory, request: Submission, caller: Caller = ADMIN
) -> Submitted:
    settings = admission.settings()
    if request.user is not None and not directory.user(request.user):
        raise invalid(f"user: there is no user {request.user[:40]!r}")
    sender, recipients = _addresses(request, settings.limits.recipients)
    try:
        envelope = admission.begin(Client(caller.address, True, request.user or ""), sender)
    except Refused as refusal:
        raise Problem(_status(refusal), refusal.text) from None
    if _is_large(request):
        pieces = await asyncio.to_thread(_message, request, settings.limits)
    else:
        pieces = [b"".join(_message(request, settings.limits))]
    refusals: dict[str, Refused] = {}
    draft = admission.draft(stuffed=False)
    try:
        await _add_recipients(admission, envelope, recipients, refusals)
        key = (request.idempotency_key or "").strip()
        for piece in pieces if envelope.addressees or key else ():
            await draft.feed_whole(piece)
        pieces.clear()
        if not envelope.addressees:
            if key and (earlier := await _earlier(admission, envelope, await draft.finish(), key)):
                return Submitted(queue_id(earlier), [])
            first = next(iter(refusals.values()))
            raise Refused(first.code, first.status, f"No recipient was accepted. {first.text}")
        accepted = await admission.accept(envelope, await draft.finish(), _steering(request))
    except Refused as refusal:
        raise Problem(_status(refusal), refusal.text, _listed(refusals | envelope.doomed)) from None
    finally:
        draft.discard()
    return Submitted(accepted.queue_id, _listed(refusals | accepted.failed))


async def _earlier(admission: Admission, envelope: Envelope, content: Content, key: str) -> int | None:
    try:
        return await admission.earlier(envelope, content, key)
    finally:
        remove(content.path)


async def _add_recipients(
    admission: Admission, envelope: Envelope, recipients: list[str], refusals: dict[str, Refused]
) -> None:
    """One temporary refusal refuses the whole request, so that repeating it is safe."""
    for address in recipients:
        try:
            await admission.recipients.add(envelope, address)
        except Refused as refusal:
            refusals[address] = refusal
            if refusal.is_temporary:
                raise


def _status(refusal: Refused) -> HTTPStatus:
    if isinstance(refusal, KeyReused | NotAllowed):
        return HTTPStatus.CONFLICT if isinstance(refusal, KeyReused) else HTTPStatus.FORBIDDEN
    usual = HTTPStatus.SERVICE_UNAVAILABLE if refusal.is_temporary else HTTPStatus.UNPROCESSABLE_ENTITY
    return _STATUSES.get(refusal.status, usual)


def _listed(refusals: dict[str, Refused]) -> list[Refusal]:
    return [Refusal(address, refusal.status, str(refusal)) for address, refusal in refusals.items()]


def _addresses(request: Submission, most: int) -> tuple[str, list[str]]:
    count = len(request.to) + len(request.cc) + len(request.bcc)
    if not 0 < count <= most:
        raise invalid(f"to: a message needs 1 to {most} recipients, counting cc and bcc")
    null_sender = request.raw is not None and request.sender in ("", "<>")
    recipients = [_bare(text, field) for field in ("to", "cc", "bcc") for text in getattr(request, field)]
    return "" if null_sender else _bare(request.sender, "from"), list(dict.fromkeys(recipients))


def _bare(text: str, field: str) -> str:
    try:
        return mailbox(text)[1]
    except ValueError as error:
        raise invalid(f"{field}: {text[:80]!r}: {error}") from None


def _header_size(request: Submission) -> int:
    """The header will be no smaller than this."""
    size = len(request.subject) + sum(map(len, (*request.to, *request.cc, *request.reply_to)))
    return size + sum(len(name) + len(value) for name, value in request.headers.items() if value is not None)


def _is_large(request: Submission) -> bool:
    size = len(request.text or "") + len(request.html or "")
    for one in request.attachments:
        size += len(one.content) + _HEADER_WEIGHT * (len(one.filename) + len(one.content_type)) + 1000
    return size + _HEADER_WEIGHT * _header_size(request) > LARGE


def _message(request: Submission, limits: Limits) -> list[bytes]:
    if request.raw is not None:
        if any(parts := _parts_of(request)):
            extra = next(name for name, part in zip(_PARTS, parts, strict=True) if part)
            raise invalid(f"{extra}: cannot be given with raw, which is the whole message")
        if not request.raw:
            raise invalid("raw: it is empty")
        return [request.raw]
    if not (request.subject or request.text is not None or request.html is not None or request.attachments):
        raise invalid("the message is empty: give a subject, text, html or attachments; or raw")
    attachments = [
        Attachment(one.filename, one.content, one.content_type, one.content_id) for one in request.attachments
    ]
    if _header_size(request) > limits.header_size:
        text = f"The header fields are larger than the limit of {limits.header_size} bytes"
        raise Problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, text)
    if least_size(request.text, request.html, attachments) > limits.message_size:
        raise Problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large(limits).text)
    try:
        return compose(
            sender=request.sender,
            to=list(request.to),
            cc=list(request.cc),
            reply_to=list(request.reply_to),
            subject=request.subject,
            text=request.text,
            html=request.html,
            headers={name: value for name, value in request.headers.items() if value is not None},
            attachments=attachments,
        )
    except ValueError as error:
        raise invalid(str(error)) from None


def _steering(request: Submission) -> dict[str, str]:
    fields = {
        name: value for field, name in _STEERING.items() if (value := getattr(request, field)) is not None
    }
    if request.metadata is not None:
        fields["X-Relay-Metadata"] = msgspec.json.encode(request.metadata).decode()
    return fields
