"""A caught message with its parts decoded, however broken it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import getaddresses

from relay.admin.operations.results import CapturedAddresses, CapturedAttachment, CapturedMail, File
from relay.core.address import with_a_labels
from relay.core.ids import queue_id
from relay.core.units import format_time
from relay.log import log
from relay.sink.mail import Mail
from relay.store.captured import Caught


def unopened(caught: Caught) -> CapturedMail:
    return CapturedMail(
        id=str(caught.id),
        time=format_time(caught.time),
        queue_id=queue_id(caught.message) if caught.message else None,
        sender=caught.sender,
        to=caught.recipients,
        subject=caught.subject,
        size=caught.size,
    )


def opened(caught: Caught, raw: bytes) -> CapturedMail:
    shown, mail = unopened(caught), Mail(caught.sender, caught.recipients, raw)
    shown.text, shown.html, shown.links, shown.attachments, shown.raw = "", "", [], [], raw
    with _as_far_as_it_can_be_read(caught):
        shown.subject = _whole_characters(mail.subject)
        shown.text, shown.html = _whole_characters(mail.text), _whole_characters(mail.html)
        shown.links = [*map(_whole_characters, mail.links)]
        content_ids = [str(part.get("Content-ID", "")).strip("<> ") for part in mail.attached_parts]
        shown.attachments = [
            CapturedAttachment(
                _whole_characters(name), _whole_characters(kind), len(content), _whole_characters(content_id)
            )
            for (name, kind, content), content_id in zip(mail.attachments, content_ids, strict=True)
        ]
        shown.addresses = _addresses(mail)
    return shown


def attached_files(caught: Caught, raw: bytes) -> list[File]:
    with _as_far_as_it_can_be_read(caught):
        return [
            File(_whole_characters(name), _whole_characters(kind), content)
            for name, kind, content in Mail(caught.sender, caught.recipients, raw).attachments
        ]
    return []


@contextmanager
def _as_far_as_it_can_be_read(caught: Caught) -> Iterator[None]:
    """The parser raises all sorts of errors on broken mail, whose raw form must still be given."""
    try:
        yield
    except Exception as error:
        log.warning("captured.unreadable", id=caught.id, error=repr(error))


def _addresses(mail: Mail) -> CapturedAddresses:
    """A Bcc field is never sent, so those recipients are the envelope's that no other field names."""
    author, to, cc, reply_to = (
        [_whole_characters(str(value)) for value in mail.parsed.get_all(name, [])]
        for name in ("From", "To", "Cc", "Reply-To")
    )
    named = {with_a_labels(address).lower() for _, address in getaddresses([*to, *cc])}
    bcc = [address for address in mail.recipients if address.lower() not in named]
    return CapturedAddresses(*(", ".join(values) for values in (author, to, cc, bcc, reply_to)))


def _whole_characters(text: str) -> str:
    """JSON cannot hold the lone surrogates that stand for undecodable bytes."""
    return text.encode(errors="replace").decode()
