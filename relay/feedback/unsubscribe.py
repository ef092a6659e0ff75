"""The page behind an unsubscribe link (RFC 8058)."""

from html import escape
from typing import Final

from aiohttp import web

from relay.core.bounces.feedback import Finding
from relay.core.model import EventType
from relay.core.suppression.links import Links, Subscription
from relay.feedback.answers import HEADERS, WrongGuess, not_allowed, plain
from relay.feedback.notices import Forgotten, Notices
from relay.store.feedback import Reference
from relay.store.store import Store
from relay.users.directory import Directory

_LARGEST_FORM: Final = 65_536  # It is not read: receivers encode it in several ways, and the link says all.
_HEADERS: Final = HEADERS | {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Robots-Tag": "noindex",
}
_PAGE: Final = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark }}
body {{ font: 1.1rem/1.5 system-ui, sans-serif; max-width: 32rem; margin: 4rem auto; padding: 0 1rem }}
button {{ font: inherit; padding: 0.5rem 1.5rem }}
</style>
<h1>{title}</h1>
<p>{text}</p>
{form}</html>
"""
_FORM: Final = """<form method="post">
<input type="hidden" name="List-Unsubscribe" value="One-Click">
<button type="submit">Unsubscribe</button>
</form>
"""


def _page(title: str, text: str, form: str = "", status: int = 200) -> web.Response:
    html = _PAGE.format(title=title, text=escape(text), form=form)
    return web.Response(status=status, text=html, content_type="text/html", headers=_HEADERS)


class UnsubscribePage:
    def __init__(self, store: Store, notices: Notices, directory: Directory) -> None:
        self._directory = directory
        self._store, self._notices, self._links = store, notices, Links(store.secret)

    async def answer(self, request: web.Request, token: str) -> web.Response:
        """Raises WrongGuess or StoreError. The page never shows the address: mail is often forwarded."""
        subscription = self._links.read(token)
        if subscription is None:
            text = "This link is not valid. It may have been cut short when it was copied."
            raise WrongGuess(_page("Unknown link", text, status=404))
        sender = subscription.sender_domain
        if request.method in ("GET", "HEAD"):  # Scanners follow links, so these change nothing.
            return _page("Unsubscribe", f"Stop newsletters and other bulk mail from {sender}?", _FORM)
        if request.method != "POST":
            return not_allowed("GET", "HEAD", "POST")
        if (request.content_length or 0) > _LARGEST_FORM:
            return plain(413, f"The body is over {_LARGEST_FORM} bytes.")
        await self._unsubscribe(subscription)
        return _page("Unsubscribed", f"You will get no more newsletters or other bulk mail from {sender}.")

    async def _unsubscribe(self, subscription: Subscription) -> None:
        message, address, sender_domain, user = subscription
        row = (await self._store.locate([Reference(address.lower(), message, ())], 0)).rows[0]
        notice = self._notices.notice(
            Finding(EventType.UNSUBSCRIBED, address),
            row,
            forgotten=Forgotten(message, sender_domain),
            # The link's name for the user may since have been given to another.
            more=None if row else {"user": self._directory.name_in_history(user, message)},
        )
        notice.renews = True
        await self._notices.commit([notice])
