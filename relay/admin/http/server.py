"""The HTTP port: the operations as JSON, the metrics and the health check."""

import asyncio
import logging
import re
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import quote

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from relay.admin.http import openapi
from relay.admin.http.access import Access
from relay.admin.http.departure import while_connected
from relay.admin.http.request_bodies import Bodies, largest_submission
from relay.admin.operations import catalog
from relay.admin.operations.caller import Caller
from relay.admin.operations.catalog import AnyOperation
from relay.admin.operations.decoding import LARGEST_REQUEST, fields_of, read_request, words_of
from relay.admin.operations.long_poll import seconds_to_wait
from relay.admin.operations.problems import Problem, decoded, invalid, misshapen, own_fault
from relay.admin.operations.registry import Operations, require_allowed
from relay.admin.operations.reports import report_as_file
from relay.admin.operations.requests import ListSuppressions, Request
from relay.admin.operations.results import Failure, File
from relay.admin.operations.sheets import BATCH, as_csv, as_utf8
from relay.admin.operations.submission import LARGE
from relay.config.settings import Settings
from relay.core.units import Endpoint
from relay.events.metrics import CONTENT_TYPE, Metrics
from relay.intake.smtp.listeners import bind
from relay.store.database import StoreError

_MOST_CONNECTIONS: Final = 1000
_LARGEST_IMPORT: Final = 128_000_000
_GRACE: Final = 5.0  # For requests under way at a stop.
_HEADERS: Final = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Server": "relay"}
_HEADERS_BY_STATUS: Final = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "60"},
    503: {"Retry-After": "10"},
}
# What is not HTTP gets its 400, but no traceback in the log: anyone can send it, and it may quote a token.
_SERVER_LOG: Final = logging.getLogger("relay.http")
_SERVER_LOG.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


def json_response(value: object, status: int = 200) -> web.Response:
    headers = _HEADERS | _HEADERS_BY_STATUS[status] if status in _HEADERS_BY_STATUS else _HEADERS
    return web.Response(
        body=msgspec.json.encode(value), status=status, headers=headers, content_type="application/json"
    )


def _file_response(file: File) -> web.Response:
    """A stranger chose its name, type and content, so a browser must save it and run nothing in it."""
    is_type = re.fullmatch(r"[\w.+-]{1,127}/[\w.+-]{1,127}", file.content_type, re.ASCII)
    name = f"; filename*=UTF-8''{quote(file.filename[:255], safe='')}" if file.filename else ""  # RFC 6266
    headers = {
        "Content-Type": file.content_type if is_type else "application/octet-stream",
        "Content-Disposition": f"attachment{name}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    return web.Response(body=file.content, headers=_HEADERS | headers)


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class HttpPort:
    """Add further pages with `route`, before `start`."""

    def __init__(
        self, settings: Callable[[], Settings], access: Access, operations: Operations, metrics: Metrics
    ) -> None:
        self.operations, self.metrics = operations, metrics
        self._settings, self.access = settings, access
        self.address: Endpoint | None = None
        self._bodies = Bodies()
        self._app = web.Application()
        self._runner: web.AppRunner | None = None
        self._listening: asyncio.Server | None = None
        for operation in operations.offered:
            self.route(operation.method, operation.path, partial(self._operate, operation))
        self.route("GET", openapi.EXPORT_PATH, self._export)
        self.route("GET", openapi.OWN_PATH, self._describe)
        self.route("GET", "/metrics", self._render_metrics)
        for method in ("GET", "HEAD"):
            self.route(method, "/healthz", self._health)
            self.route(method, "/livez", self._alive)

    def route(self, method: str, path: str, handler: Handler) -> None:
        """The handler checks its own caller, and may raise Problem."""

        async def answer(request: web.Request) -> web.StreamResponse:
            try:
                return await handler(request)
            except Problem as error:
                problem = error
            except StoreError:
                problem = Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the store cannot be used just now")
            except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
                problem = Problem(HTTPStatus.BAD_REQUEST, "the request's body is cut short or malformed")
            except web.HTTPException:
                raise
            except Exception as error:
                problem = own_fault(error)
            response = json_response(problem.failure, problem.status)
            if problem.status == HTTPStatus.SERVICE_UNAVAILABLE:  # Its connection may be needed by another.
                response.force_close()
            return response

        self._app.router.add_route(method, path, answer)

    async def start(self, endpoint: Endpoint) -> None:
        """Raises CannotListen."""
        await self.access.make_admin_token()
        self.route("*", "/{anything:.*}", self._no_such_path)
        listening = bind(endpoint, "http.address")
        self._runner = web.AppRunner(
            self._app,
            access_log=None,
            logger=_SERVER_LOG,
            auto_decompress=False,
            keepalive_timeout=75,
            shutdown_timeout=_GRACE,
        )
        await self._runner.setup()
        server = self._runner.server
        assert server

        def connected() -> asyncio.Protocol:  # Descriptors that it took would be missing for mail.
            return server() if len(server.connections) < _MOST_CONNECTIONS else _TurnAway()

        self._listening = await asyncio.get_running_loop().create_server(
            connected, sock=listening, backlog=1024
        )
        self.address = Endpoint(*listening.getsockname()[:2])

    async def stop(self) -> None:
        runner, self._runner = self._runner, None
        if self._listening:
            self._listening.close()
        if runner:
            await runner.cleanup()

    async def _operate(self, operation: AnyOperation, request: web.Request) -> web.Response:
        caller = await self.access.caller(request)
        require_allowed(operation, caller)  # Before any body is read.
        if not operation.has_body:
            return await self._call(operation, _from_url(operation, request), request, caller)
        # Ignoring a field could turn a narrow change into a wide one.
        if request.query_string and not _is_file(operation, request):
            raise invalid(f"a {operation.method} takes its fields as JSON in the body, not in the URL")
        if request.content.is_eof() and (size := request.content_length) is not None and size <= LARGE:
            # Most are here whole by now.
            asked = _from_body(operation, request.content.read_nowait(), request)
            return await self._call(operation, asked, request, caller)
        limits = self._settings().limits
        most = largest_submission(limits) if operation is catalog.SUBMIT else LARGEST_REQUEST
        async with self._bodies.read(
            request, _LARGEST_IMPORT if operation is catalog.IMPORT else most, limits
        ) as body:
            if body.tell() > LARGE:
                asked = await asyncio.to_thread(_from_body, operation, body.getvalue(), request)
            else:
                asked = _from_body(operation, body.getvalue(), request)
            body.close()
            await self.access.caller(request)  # Its token may have been removed meanwhile.
            return await self._call(operation, asked, request, caller)

    async def _call(
        self, operation: AnyOperation, asked: Any, request: web.Request, caller: Caller
    ) -> web.Response:
        if seconds_to_wait(asked):
            async with while_connected(request):
                result = await self.operations.call(operation, asked, caller)
            await self.access.caller(request)  # Its token may have been removed meanwhile.
            return json_response(result, operation.status)
        if operation is catalog.SUBMIT and (key := request.headers.get("Idempotency-Key")) is not None:
            asked = msgspec.structs.replace(asked, idempotency_key=key)
        result = await self.operations.call(operation, asked, caller)
        if operation is catalog.REPORT and asked.format == "csv":
            result = await asyncio.to_thread(report_as_file, result)
        return _file_response(result) if isinstance(result, File) else json_response(result, operation.status)

    async def _export(self, request: web.Request) -> web.StreamResponse:
        await self.access.require(request)
        page = await self.operations.call(catalog.SUPPRESSIONS, ListSuppressions(limit=BATCH))
        download = {
            "Content-Type": "text/csv; charset=utf-8",
            "Content-Disposition": "attachment; filename=suppressions.csv",
        }
        response = web.StreamResponse(headers=_HEADERS | download)
        await response.prepare(request)
        try:
            await response.write(as_csv(page.suppressions, header=True))
            while page.cursor:
                page = await self.operations.call(
                    catalog.SUPPRESSIONS, ListSuppressions(limit=BATCH, cursor=page.cursor)
                )
                await response.write(as_csv(page.suppressions, header=False))
        except (Problem, ConnectionError):
            if request.transport:  # So that half a list cannot pass for the whole.
                request.transport.abort()
        return response

    async def _describe(self, request: web.Request) -> web.Response:
        await self.access.require(request, "user")
        return json_response(openapi.describe(self.operations.offered))

    async def _render_metrics(self, request: web.Request) -> web.Response:
        await self.access.require(request, "metrics")
        return web.Response(
            body=await self.metrics.render(), headers=_HEADERS | {"Content-Type": CONTENT_TYPE}
        )

    async def _health(self, _: web.Request) -> web.Response:
        health = await self.operations.health()
        return json_response(health, HTTPStatus.OK if health.healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _alive(self, _: web.Request) -> web.Response:
        """It asks nothing of the store: a restart would not mend a full disk or a database that is away."""
        return json_response({"alive": True})

    async def _no_such_path(self, request: web.Request) -> web.Response:
        await self.access.caller(request)
        if methods := [one.method for one in self.operations.offered if one.path == request.path]:
            response = json_response(Failure(f"use {' or '.join(methods)}"), HTTPStatus.METHOD_NOT_ALLOWED)
            response.headers["Allow"] = ", ".join(methods)
            return response
        hint = (
            "it needs `relay run --dev`" if request.path.startswith("/v1/dev/") else f"see {openapi.OWN_PATH}"
        )
        raise Problem(HTTPStatus.NOT_FOUND, f"there is no such path here; {hint}")


def _is_file(operation: AnyOperation, request: web.Request) -> bool:
    return operation is catalog.IMPORT and request.content_type != "application/json"


def _from_body(operation: AnyOperation, body: bytes, request: web.Request) -> Any:
    if request.match_info:  # The names in the path are fields too, and outrank the body's.
        body = msgspec.json.encode(decoded(body or b"{}", dict[str, msgspec.Raw]) | request.match_info)
    if not _is_file(operation, request):
        return read_request(body or b"{}", operation.request)
    try:
        data = as_utf8(body, (request.charset or "utf-8").lower())
    except (UnicodeError, LookupError):
        advice = "save it as CSV in UTF-8, or name its charset in Content-Type"
        raise invalid(f"the file is not {(request.charset or 'UTF-8')[:40]} text; {advice}") from None
    return msgspec.structs.replace(_from_url(operation, request, csv=""), csv=data)


def _from_url(operation: AnyOperation, request: web.Request, **more: str) -> Any:
    """A field that takes several values may be repeated, or have commas between them."""
    query = request.query
    fields: dict[str, object] = dict(query.items())
    kind: type[Request] = operation.request
    for field in fields_of(kind):
        if field.holds_words and field.key in query:
            fields[field.key] = words_of(field, ",".join(query.getall(field.key)).split(","))
    try:
        return msgspec.convert(fields | request.match_info | more, operation.request, strict=False)
    except msgspec.ValidationError as error:
        raise misshapen(error) from None
