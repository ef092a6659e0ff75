"""The mail that the relay itself sends: DSNs, and undeliverable ones passed to the postmaster."""

from collections.abc import Callable, Sequence
from typing import Final

from relay.config.aliases import Aliases
from relay.config.settings import Settings
from relay.core.bounces.dsn import Action, write_dsn
from relay.core.ids import queue_id
from relay.core.mime.incoming import content_of
from relay.core.model import Content, Options, Recipient
from relay.log import log
from relay.queue.arrivals import Addressee, Arrivals
from relay.store.change import Arrival
from relay.store.store import Store

_LARGEST_RETURNED: Final = 50_000
_REPORT: Final = Options(is_report=True)
_DEAD_LETTER: Final = Options(is_report=True, is_dead_letter=True)


class Dsns:
    def __init__(
        self,
        settings: Callable[[], Settings],
        aliases: Callable[[], Aliases],
        arrivals: Arrivals,
        store: Store,
    ) -> None:
        self._settings, self._aliases, self._arrivals, self._store = settings, aliases, arrivals, store

    def report_on(self, action: Action, rows: Sequence[Recipient], content: Content | None) -> list[Arrival]:
        """One DSN for rows of one message, or none if its sender is an alias for /dev/null.

        Without `content` it returns nothing of the original.
        """
        settings, message = self._settings(), rows[0].message
        # The links in urgent mail may still be live, and a bounce is often read by someone else.
        whole = action == "failed" and message.mail_class != "urgent" and message.options.ret != "HDRS"
        if not (addressees := self._addressees(message.sender)):
            return []
        report = self._arrivals.message("", len(addressees), "default", _REPORT)
        name, about = queue_id(report.id), queue_id(message.id)
        text = write_dsn(
            action,
            message,
            rows,
            head=content.head if content else b"",
            body=content.body if content and whole and content.body_size <= _LARGEST_RETURNED else None,
            hostname=settings.hostname,
            postmaster=settings.postmaster or "",
            report_id=name,
            now=report.created,
        )
        report.message_id, report.subject = f"<{name}@{settings.hostname}>", f"Report on {about}: {action}"
        log.info("dsn.queued", queue_id=name, about=about, action=action, to=message.sender)
        arrival = self._arrivals.arrival(report, content_of(text), addressees)
        arrival.about = tuple(row.id for row in rows)
        return [arrival]

    async def copy_for_postmaster(self, rows: Sequence[Recipient]) -> list[Arrival]:
        """These rows of a report have failed, and a report has no sender to tell."""
        if not (addressees := self._addressees(str(self._settings().postmaster))):
            return []
        original = rows[0].message
        content = await self._store.files.copy(await self._store.content(original.id))
        copy = self._arrivals.message("", len(addressees), "default", _DEAD_LETTER)
        copy.message_id, copy.subject, copy.client = original.message_id, original.subject, original.client
        arrival = self._arrivals.arrival(copy, content, addressees)
        arrival.about = tuple(row.id for row in rows)
        return [arrival]

    def _addressees(self, address: str) -> list[Addressee]:
        return [Addressee(one) for one in self._aliases().expand_own(address)]
