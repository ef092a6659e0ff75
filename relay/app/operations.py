"""Putting together the operations of one queue."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from relay.admin.operations import catalog
from relay.admin.operations.audit import AuditLog
from relay.admin.operations.caught_mail import CaughtMail
from relay.admin.operations.destinations import DestinationOperations
from relay.admin.operations.domains import DomainOperations
from relay.admin.operations.events import EventOperations
from relay.admin.operations.long_poll import LongPolls
from relay.admin.operations.outlooks import Outlooks
from relay.admin.operations.queue_changes import Action, QueueChanges
from relay.admin.operations.queue_views import QueueViews
from relay.admin.operations.registry import Operations
from relay.admin.operations.reports import ReportOperations
from relay.admin.operations.resends import Resends
from relay.admin.operations.sources import SourceOperations
from relay.admin.operations.status import Presence, StatusOperations
from relay.admin.operations.store_key import rekey
from relay.admin.operations.submission import submit
from relay.admin.operations.suppressions import SuppressionOperations
from relay.admin.operations.users import UserOperations
from relay.app.queue import OpenQueue


def operations_of(queue: OpenQueue, presence: Callable[[], Presence] | None = None) -> Operations:
    """Without `presence`, no relay is running on the queue."""
    settings, clock, store, scheduler = queue.settings, queue.clock, queue.store, queue.scheduler
    admission, overview, polls = queue.admission, scheduler.overview, LongPolls(store, queue.feed)
    outlooks = Outlooks(clock, store, overview, queue.suppressions)
    views = QueueViews(clock, store, overview, outlooks)
    resends = Resends(clock, store, queue.arrivals, queue.suppressions, admission, scheduler)
    changes = QueueChanges(clock, store, scheduler, resends, views, outlooks)
    destinations = DestinationOperations(
        settings, queue.router, clock, scheduler.controls, overview, scheduler.destinations
    )
    sources = SourceOperations(settings, clock, scheduler.controls, overview)
    suppressions = SuppressionOperations(settings, clock, store, queue.users.directory)
    users = UserOperations(settings, clock, store, queue.users, changes, queue.webhooks)
    domains = DomainOperations(settings, clock, store, queue.users)
    audit = AuditLog(settings, clock, store)
    events = EventOperations(clock, store, queue.feedback, polls)
    caught = CaughtMail(store, polls)
    status = StatusOperations(
        settings, clock, store, admission, overview, destinations, sources, queue.webhooks, queue.users,
        polls, presence,
    )  # fmt: skip

    operations = Operations(polls, status.health, audit)
    offer = operations.offer
    offer(catalog.STATUS, status.status)
    offer(catalog.SUBMIT, partial(submit, admission, queue.users.directory))
    offer(catalog.SHOW, views.show)
    offer(catalog.EVENTS, events.events)
    offer(catalog.REPORT, ReportOperations(clock, queue.reading).report)
    offer(catalog.FEEDBACK, events.feedback)
    offer(catalog.CAPTURED, caught.list)
    offer(catalog.CAPTURED_MAIL, caught.show)
    offer(catalog.CAPTURED_RAW, caught.raw)
    offer(catalog.CAPTURED_ATTACHMENT, caught.attachment)
    offer(catalog.QUEUE, views.rows)
    offer(catalog.GROUPS, views.groups)
    for action in get_args(Action):
        offer(catalog.CHANGES[action], partial(changes.change, action))
    offer(catalog.DRAIN, status.drain)
    offer(catalog.UNDRAIN, status.undrain)
    offer(catalog.DESTINATIONS, destinations.list)
    offer(catalog.PAUSE, destinations.pause)
    offer(catalog.LIMIT, destinations.limit)
    offer(catalog.RESUME, destinations.resume)
    offer(catalog.SOURCES, sources.list)
    offer(catalog.PAUSE_SOURCE, sources.pause)
    offer(catalog.LIMIT_SOURCE, sources.limit)
    offer(catalog.RESUME_SOURCE, sources.resume)
    offer(catalog.SUPPRESSIONS, suppressions.list)
    offer(catalog.SUPPRESS, suppressions.add)
    offer(catalog.UNSUPPRESS, suppressions.remove)
    offer(catalog.IMPORT, suppressions.import_csv)
    offer(catalog.USERS, users.page)
    offer(catalog.USER, users.show)
    offer(catalog.PUT_USER, users.put)
    offer(catalog.REMOVE_USER, users.remove)
    offer(catalog.SUSPEND_USER, users.suspend)
    offer(catalog.RESUME_USER, users.resume)
    offer(catalog.ADD_TOKEN, users.add_token)
    offer(catalog.REMOVE_TOKEN, users.remove_token)
    offer(catalog.PUT_WEBHOOK, users.put_webhook)
    offer(catalog.REMOVE_WEBHOOK, users.remove_webhook)
    offer(catalog.DOMAINS, domains.page)
    offer(catalog.DOMAIN, domains.show)
    offer(catalog.PUT_DOMAIN, domains.put)
    offer(catalog.REMOVE_DOMAIN, domains.remove)
    offer(catalog.VERIFY_DOMAIN, domains.verify)
    offer(catalog.ROTATE_KEY, domains.rotate)
    offer(catalog.REKEY, partial(rekey, queue.users, store))
    offer(catalog.AUDIT, audit.page)
    return operations
