"""From JSON, as people write it, to a request.

Decoded JSON can take fifty times the memory of its text. So a request is first split into its fields, still
undecoded, and each is measured. Only a message's content and an imported file may be large.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from itertools import islice
from types import GenericAlias
from typing import Annotated, Any, Final, NamedTuple, TypeVar, get_args, get_origin

import msgspec
from msgspec import Raw

from relay.admin.operations import json_strings
from relay.admin.operations.problems import Problem, decoded, invalid, misshapen
from relay.admin.operations.requests import Form, Request
from relay.core.model import State

R = TypeVar("R", bound=Request)

LARGEST_REQUEST: Final = 4_000_000  # Bytes of JSON, apart from content.
_LARGEST_VALUE: Final = 65_536  # Of a field that is not a list.
_LARGEST_HEADERS: Final = 1_000_000
_MOST_BRACES: Final = 100_000  # In a list of attachments: ten for each that is allowed.
_NULL: Final = Raw(b"null")
_CONTENT: Final[dict[Form | None, Callable[[Raw], bytes]]] = {
    Form.TEXT: json_strings.from_text,
    Form.BASE64: json_strings.from_base64,
}
# A mailbox's text runs to the next comma or semicolon that is outside quotes and angle brackets.
_MAILBOX: Final = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|<[^>]*+>?|[^,;"<]++)++')


class Field(NamedTuple):
    name: str
    key: str  # Its name in JSON.
    type: Any
    required: bool
    form: Form | None
    item: Any  # The type of its items, if it is a list.

    @property
    def holds_requests(self) -> bool:
        return isinstance(self.item, type) and issubclass(self.item, Request)

    @property
    def holds_words(self) -> bool:
        return self.item is not None and not self.holds_requests


@cache
def fields_of(kind: type[Request]) -> list[Field]:
    fields = []
    for one in msgspec.structs.fields(kind):
        plain, *notes = get_args(one.type) if get_origin(one.type) is Annotated else (one.type,)
        form = next((note for note in notes if isinstance(note, Form)), None)
        item = get_args(plain)[0] if get_origin(plain) in (list, tuple) else None
        fields.append(Field(one.name, one.encode_name, one.type, one.required, form, item))
    return fields


def read_request(body: bytes | Raw, kind: type[R]) -> R:
    """Raises Problem. The request keeps no reference to the body."""
    if (request := _if_small_and_tidy(body, kind)) is not None:
        return request
    if len(body) > LARGEST_REQUEST:
        content = _content_size(decoded(body, _outline(kind, strict=False)), kind)
        if len(body) - content > LARGEST_REQUEST:
            raise _too_large("the request, apart from a message's content or a file,", LARGEST_REQUEST)
    return _filled(decoded(body, _outline(kind, strict=True)), kind, "")


def _if_small_and_tidy(body: bytes | Raw, kind: type[R]) -> R | None:
    """Most are, and those need no splitting."""
    try:
        return msgspec.json.decode(body, type=kind) if len(body) <= _LARGEST_VALUE else None
    except (ValueError, RecursionError):
        return None


def words_of(field: Field, given: str | list[str]) -> list[str]:
    """For a list of words or addresses, which may also be given as one string."""
    if isinstance(given, str):
        given = _mailboxes(given) if field.form is Form.MAILBOXES else [given]
    return [state.value for state in State] if field.item is State and "all" in given else given


def _mailboxes(text: str) -> list[str]:
    """As in a To field. A piece without an address starts the next one's name: `Lee, Ana <a@b>`."""
    mailboxes, start = [], None
    for piece in _MAILBOX.finditer(text):
        start = piece.start() if start is None and piece[0].strip() else start
        if "@" in piece[0]:
            mailboxes.append(text[start : piece.end()].strip())
            start = None
    return mailboxes if start is None else [*mailboxes, text[start:].strip()]


@cache
def _outline(kind: type[Request], *, strict: bool) -> Any:
    """A struct with the same fields, left undecoded. Unless it is strict, it skips unknown ones unread."""
    fields = fields_of(kind)
    return msgspec.defstruct(
        kind.__name__,
        [(one.name, Raw) if one.required else (one.name, Raw, _NULL) for one in fields],
        rename={one.name: one.key for one in fields},
        kw_only=True,
        forbid_unknown_fields=strict,
    )


def _content_size(outline: Any, kind: type[Request]) -> int:
    size = 0
    for field in fields_of(kind):
        raw = getattr(outline, field.name)
        if field.form in _CONTENT:
            size += len(raw)
        elif field.holds_requests and raw != _NULL:
            if any(islice(re.finditer(rb"\{", raw), _MOST_BRACES, None)):
                raise Problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{field.key}: there are too many")
            with _naming(field.key):
                items = _outlines(raw, field.item, strict=False)
            size += sum(_content_size(item, field.item) for item in items)
    return size


def _outlines(raw: Raw, kind: type[Request], *, strict: bool) -> Any:
    return msgspec.json.decode(raw, type=GenericAlias(list, _outline(kind, strict=strict)))


def _filled(outline: Any, kind: type[R], within: str) -> R:
    values = {}
    for field in fields_of(kind):
        if (raw := getattr(outline, field.name)) != _NULL or field.required:  # A null is as good as absent.
            with _naming(within + field.key):
                values[field.name] = _value(raw, field, within + field.key)
    return kind(**values)


def _value(raw: Raw, field: Field, place: str) -> object:
    if field.form in _CONTENT:
        return _CONTENT[field.form](raw)
    if field.holds_requests:
        # The outlines come first, since they stop at the first item that is no object.
        pairs = zip(
            _outlines(raw, field.item, strict=True), msgspec.json.decode(raw, type=list[Raw]), strict=True
        )
        items = [
            _if_small_and_tidy(whole, field.item) or _filled(outline, field.item, f"{place}[{number}].")
            for number, (outline, whole) in enumerate(pairs)
        ]
        return msgspec.convert(items, field.type)
    if field.holds_words:
        return msgspec.convert(words_of(field, msgspec.json.decode(raw, type=str | list[str])), field.type)
    most = _LARGEST_HEADERS if field.form is Form.HEADERS else _LARGEST_VALUE
    if len(raw) > most:
        raise _too_large(f"{place}: it", most)
    return msgspec.json.decode(raw, type=field.type)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise misshapen(error, place) from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{place}: {error}") from None


def _too_large(what: str, most: int) -> Problem:
    return Problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{what} is larger than the limit of {most} bytes")
