"""The links in a message's bodies, as its reader's browser or mail program would follow them."""

import contextlib
import re
from html.entities import html5
from html.parser import HTMLParser
from typing import Final
from urllib.parse import urljoin

_URL: Final = re.compile(r"""https?://[^\s<>"]+""", re.IGNORECASE)
_OPENERS: Final = {")": "(", "]": "["}
_NAMED_REFERENCE: Final = re.compile(r"&([A-Za-z0-9]+)([;=]?)")
# The URL Standard's parser drops these around an address, and tabs and line breaks within it.
_AROUND: Final = "".join(map(chr, range(0x21)))
_WITHIN: Final = dict.fromkeys(b"\t\r\n")


def links_in_text(text: str) -> list[str]:
    return [_without_punctuation(url) for url in _URL.findall(text)]


def links_in_html(html: str) -> list[str]:
    anchors = _Anchors()
    anchors.feed(_NAMED_REFERENCE.sub(_as_in_an_attribute, html))
    anchors.close()
    return [_resolved(target, anchors.base) for target in anchors.targets]


def _without_punctuation(url: str) -> str:
    """What ends the sentence, or closes a bracket opened before the address, is not part of it."""
    url = url.rstrip(".,;:!?'")
    if (opener := _OPENERS.get(url[-1])) and url.count(url[-1]) > url.count(opener):
        return url[:-1].rstrip(".,;:!?'")
    return url


def _as_in_an_attribute(found: re.Match[str]) -> str:
    """Escape an ampersand that Python's parser would decode and a browser would not, as in "&region=".

    In an attribute, a name without a semicolon counts only if no "=", letter or digit follows it
    (HTML Standard, "Named character reference state").
    """
    name, end = found.groups()
    is_reference = end != "=" and name + end in html5
    return found[0] if is_reference else f"&amp;{name}{end}"


def _resolved(target: str, base: str | None) -> str:
    if base and ":" not in target.partition("/")[0]:
        with contextlib.suppress(ValueError):
            return urljoin(base, target)
    return target


class _Anchors(HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("script", "style", "textarea", "title")  # type: ignore[misc, assignment, unused-ignore]

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.base: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        first = next((value for name, value in attrs if name == "href"), None)
        target = (first or "").strip(_AROUND).translate(_WITHIN)
        if tag in ("a", "area") and target:
            self.targets.append(target)
        elif tag == "base" and self.base is None and first is not None:
            self.base = target

    def parse_marked_section(self, i: int, report: object = 1) -> int:
        """Python raises at a "<![" that it does not know. For a browser it starts a comment that ">" ends."""
        return self.parse_bogus_comment(i)
