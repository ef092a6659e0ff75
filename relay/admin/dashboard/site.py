"""What the HTTP port serves for the dashboard, beside the API that it presents."""

import hmac
import secrets
from collections.abc import Callable, Iterator
from functools import cache, partial
from http import HTTPStatus
from importlib.resources import files
from typing import Final

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from relay.admin.dashboard.logins import Logins
from relay.admin.http.access import Access, require_same_origin
from relay.admin.http.request_bodies import Bodies
from relay.admin.operations.caller import ADMIN
from relay.admin.operations.problems import Problem, decoded, invalid
from relay.admin.operations.requests import Request
from relay.admin.operations.times import parse_end
from relay.clock import Clock
from relay.config.settings import Settings
from relay.config.values import MissingSecret
from relay.core.model import EventType
from relay.core.units import format_time
from relay.reports.reading import Reading
from relay.store.store import Store

_LARGEST_LOGIN: Final = 8192
_MEDIA_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_NOTHING: Final = "default-src 'none'; base-uri 'none'; form-action 'none'"
# With Trusted Types required and no policy allowed, the browser refuses to turn any string into markup.
_PAGE_POLICY: Final = (
    f"{_NOTHING}; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# The page fills this frame with caught HTML, which may style itself but neither run nor fetch anything.
_FRAME_POLICY: Final = (
    f"{_NOTHING}; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'; sandbox allow-same-origin"
)
_HEADERS: Final = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Server": "relay",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}


class _Credentials(Request, frozen=True, kw_only=True):
    token: str


@cache
def _static_files() -> list[tuple[str, Handler]]:
    """A test suite starts many relays in one process, and they share these."""
    static, handlers = files("relay.admin.dashboard").joinpath("static"), list[tuple[str, Handler]]()
    for file in (*static.iterdir(), *static.joinpath("uplot").iterdir()):
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
            policy = _FRAME_POLICY if file.name == "frame.html" else _PAGE_POLICY
            handlers.append((path, partial(_serve, file.read_bytes(), media_type, policy)))
    return handlers


class Dashboard:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        is_dev: bool,
        reading: Reading,
        access: Access,
    ) -> None:
        self._settings, self._reading, self._access = settings, reading, access
        self._logins, self._bodies = Logins(access, store), Bodies()
        self._clock, self._is_dev = clock, is_dev
        # Under `--dev` this logs in, so that no link need leave the token in a browser's history.
        self._invitation = secrets.token_urlsafe(16)
        access.by_cookie = self._logins.caller

    def routes(self) -> Iterator[tuple[str, str, Handler]]:
        """Each method and path, with its handler."""
        for path, handler in _static_files():
            yield from (("GET", path, handler), ("HEAD", path, handler))
        yield ("GET", "/dashboard/login", self._describe_login)
        yield ("POST", "/dashboard/login", self._log_in)
        yield ("DELETE", "/dashboard/login", self._log_out)
        yield ("GET", "/dashboard/choices", self._choices)
        yield ("GET", "/dashboard/end", self._read_end)
        yield ("GET", "/dashboard/history", self._history)

    @property
    def entrance(self) -> str:
        """The path to print for a person. Under `--dev` it logs in, until the relay stops."""
        return f"/#/login?key={self._invitation}" if self._is_dev else "/"

    async def _describe_login(self, request: web.Request) -> web.Response:
        """Anyone may ask, so a stranger learns no name and no path."""
        settings = self._settings()
        if await self._logins.caller(request) is None:
            return _json(
                {"logged_in": False, "dev": self._is_dev, "token_in_settings": bool(settings.http.token)}
            )
        return _json({
            "logged_in": True,
            "dev": self._is_dev,
            "now": format_time(self._clock.now()),
            "hostname": str(settings.hostname),
            "catches_mail": self._is_dev or settings.delivery.only_to is not None,
        })  # fmt: skip

    async def _log_in(self, request: web.Request) -> web.Response:
        require_same_origin(request)
        limits = self._settings().limits
        async with self._bodies.read(request, _LARGEST_LOGIN, limits) as body:
            token = decoded(body.getvalue(), _Credentials).token.strip()
        invited = self._is_dev and hmac.compare_digest(token.encode(), self._invitation.encode())
        if not invited and (caller := self._access.by_token(token)) != ADMIN:
            whose = "; a user's token is for the API and SMTP only" if caller and caller.user else ""
            raise Problem(HTTPStatus.UNAUTHORIZED, f"that is not the admin's token{whose}")
        response = _json({})
        try:
            self._logins.begin(request, response)
        except MissingSecret as error:
            raise Problem(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
        return response

    async def _log_out(self, request: web.Request) -> web.Response:
        require_same_origin(request)
        response = _json({})
        await self._logins.end(request, response)
        return response

    async def _choices(self, request: web.Request) -> web.Response:
        """What the forms may offer."""
        await self._access.require(request)
        settings = self._settings()
        return _json({
            "classes": list(settings.classes),
            "events": list(EventType),
            "has_return_paths": bool(settings.feedback.domain),
        })  # fmt: skip

    async def _read_end(self, request: web.Request) -> web.Response:
        """So that a form can show when "6m" ends before it is sent."""
        await self._access.require(request)
        now = self._clock.now()
        try:
            end = parse_end(request.query.get("text", ""), now)
        except ValueError as error:
            raise invalid(str(error)) from None
        return _json({"end": format_time(end), "now": format_time(now)})

    async def _history(self, request: web.Request) -> web.Response:
        await self._access.require(request)
        return _json({"minutes": await self._reading.last_hour()})


async def _serve(content: bytes, media_type: str, policy: str, _: web.Request) -> web.Response:
    headers = _HEADERS | {"Content-Security-Policy": policy}
    return web.Response(body=content, headers=headers, content_type=media_type, charset="utf-8")


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), headers=_HEADERS, content_type="application/json")
