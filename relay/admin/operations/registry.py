"""All the operations of one queue. The API, the dashboard and the commands only present them."""

import inspect
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace

from relay.admin.operations.audit import AuditLog
from relay.admin.operations.caller import ADMIN, Caller
from relay.admin.operations.catalog import AnyOperation, Asked, Given, Operation
from relay.admin.operations.long_poll import LongPolls
from relay.admin.operations.problems import Problem
from relay.admin.operations.results import Health
from relay.store.database import StoreError


class Operations:
    """`await operations.call(catalog.QUEUE, ListQueue(domain="example.net"))`"""

    def __init__(self, polls: LongPolls, health: Callable[[], Awaitable[Health]], audit: AuditLog) -> None:
        self.polls, self.health, self._audit = polls, health, audit
        self.offered: dict[AnyOperation, Callable[..., Awaitable[Any]]] = {}
        self._told_of_caller: set[AnyOperation] = set()

    def offer(self, operation: Operation[Asked, Given], handler: Callable[[Asked], Awaitable[Given]]) -> None:
        """A handler that has a parameter named `caller` is told who asks."""
        self.offered[operation] = handler
        if "caller" in inspect.signature(handler).parameters:
            self._told_of_caller.add(operation)

    async def call(self, operation: Operation[Asked, Given], request: Asked, caller: Caller = ADMIN) -> Given:
        """Raises Problem. Whatever a user's token asks for, the request is about that user alone."""
        require_allowed(operation, caller)
        if caller.role == "user":
            request = replace(request, user=caller.user)
        more = {"caller": caller} if operation in self._told_of_caller else {}
        entry, status = self._audit.begin(operation, request, caller), HTTPStatus.INTERNAL_SERVER_ERROR.value
        try:
            result: Given = await self.offered[operation](request, **more)
            status = operation.status
        except StoreError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            raise Problem(status, str(error)) from None
        except Problem as problem:
            status = problem.status
            raise
        finally:
            if entry:
                self._audit.end(entry, status)
        return result


def require_allowed(operation: AnyOperation, caller: Caller) -> None:
    if caller.role != "admin" and not (caller.role == "user" and operation.for_users):
        raise Problem(HTTPStatus.FORBIDDEN, "this needs the admin's token")
