"""Who is calling the HTTP port."""

import hmac
import json
import secrets
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus

from aiohttp import web

from relay.admin.operations.caller import ADMIN, Caller
from relay.admin.operations.problems import Problem
from relay.admin.private_files import TOKEN_FILE, write_whole
from relay.config.settings import Settings
from relay.config.values import MissingSecret, Secret
from relay.log import log
from relay.store.database import StoreError
from relay.store.store import Store
from relay.users.records import digest_of
from relay.users.users import Users


async def _nobody(_: web.Request) -> None:
    return None


class Access:
    def __init__(self, settings: Callable[[], Settings], store: Store, users: Users) -> None:
        self._settings, self._store, self._users = settings, store, users
        self.token_file = store.folder.path / TOKEN_FILE
        self._made = Secret(file=self.token_file)
        self._missing: set[str] = set()
        # The dashboard sets this to say whose login a request's cookie is, if anyone's.
        self.by_cookie: Callable[[web.Request], Awaitable[Caller | None]] = _nobody

    @property
    def admin_token(self) -> Secret:
        return self._settings().http.token or self._made

    async def make_admin_token(self) -> None:
        """Unless the settings give one. Relays that share a store share it."""
        store = self._store
        if self._settings().http.token:
            return
        token = secrets.token_urlsafe(32)
        sealer = self._users.keyring.sealer
        if store.ownership.shared and sealer.is_set:  # Then the database alone must not reveal it.
            token = token if sealer.fault else sealer.derive(b"admin " + store.secret).hex()
        elif store.ownership.shared:
            token = json.loads(await store.note_or_set("secret", "admin", json.dumps(token)))
        elif self.token_file.exists() and self.token_file.stat().st_size:
            return
        try:
            write_whole(self.token_file, f"{token}\n".encode())
        except OSError as error:
            raise StoreError(f"cannot write {self.token_file}: {error.strerror}") from None

    async def require(self, request: web.Request, *roles: str) -> Caller:
        """The admin, or one of these."""
        caller = await self.caller(request)
        if caller.role != "admin" and caller.role not in roles:
            raise Problem(HTTPStatus.FORBIDDEN, "this needs the admin's token")
        return caller

    async def caller(self, request: web.Request) -> Caller:
        """Raises Problem. A browser adds no bearer token by itself, so only cookies need more care."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if is_bearer := scheme.lower() == "bearer":
            caller = self.by_token(token.strip())
        elif caller := await self.by_cookie(request):
            require_same_origin(request)
        if caller is None:
            raise Problem(HTTPStatus.UNAUTHORIZED, "give a valid token, as in `Authorization: Bearer TOKEN`")
        address = (request.remote or "").removeprefix("::ffff:").partition("%")[0]
        return Caller(
            caller.role, caller.user, caller.via or ("token" if is_bearer else "dashboard"), address
        )

    def by_token(self, token: str) -> Caller | None:
        """A token that two roles share gets the lesser."""
        found, given = None, token.encode(errors="surrogateescape")
        if name := self._users.directory.holder_of(digest_of(given)):
            return Caller("user", name)
        for caller, secret in self._secrets():
            try:
                # Its time depends only on the length of its second argument, which the caller knows.
                if hmac.compare_digest(secret.reveal().strip().encode(), given) and given:
                    found = caller
            except MissingSecret as error:
                if str(error) not in self._missing:
                    self._missing.add(str(error))
                    log.error("http.token_unusable", error=str(error))
        return found

    def _secrets(self) -> Iterator[tuple[Caller, Secret]]:
        settings = self._settings()
        yield ADMIN, self.admin_token
        for name, user in settings.users.items():
            if user.token:
                yield Caller("user", name), user.token
        if settings.http.metrics_token:
            yield Caller("metrics"), settings.http.metrics_token


def require_same_origin(request: web.Request) -> None:
    """Refuse what a page from elsewhere made a browser send. Another port of this host is elsewhere too."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    elif origin is not None:  # Browsers leave Sec-Fetch-Site out over plain HTTP, but for localhost.
        allowed = origin.partition("://")[2] == request.host
    else:
        allowed = request.method in ("GET", "HEAD")
    if not allowed:
        raise Problem(HTTPStatus.FORBIDDEN, "a page from another site may not use the dashboard's login")
