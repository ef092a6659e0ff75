"""The blind copy for `copy_to`.

It is a message of its own, with no sender and no user. So no report, count, limit or command that concerns
the original can involve it, and a bounce that the archive writes later has nowhere to go.
"""

from collections.abc import Callable
from typing import Final

from relay.config.aliases import Aliases
from relay.config.settings import Settings
from relay.core.ids import queue_id
from relay.core.keys import FOREIGN_AUTHOR, LaneKey
from relay.core.model import Options
from relay.queue.arrivals import Addressee, Arrivals
from relay.store.change import Arrival
from relay.store.files import BodyFiles

_COPY: Final = Options(is_report=True, is_copy=True)


class Copies:
    def __init__(
        self,
        settings: Callable[[], Settings],
        aliases: Callable[[], Aliases],
        arrivals: Arrivals,
        files: BodyFiles,
    ) -> None:
        self._settings, self._aliases, self._arrivals, self._files = settings, aliases, arrivals, files

    async def of(self, original: Arrival) -> list[Arrival]:
        """There is none if the archive is among the recipients already."""
        message, archive = original.message, self._settings().copy_to
        if not archive or message.options.is_report:
            return []
        served = {row.address.lower() for row in original.rows if not row.finished}
        addressees = [
            Addressee(one, "NEVER")
            for one in self._aliases().expand_own(str(archive))
            if one.lower() not in served
        ]
        if not addressees:
            return []
        content = await self._files.copy(original.content)
        copy = self._arrivals.message("", len(addressees), "default", _COPY)
        copy.subject = f"Copy of {queue_id(message.id)}"
        if LaneKey.parse(original.rows[0].lane).author == FOREIGN_AUTHOR:
            copy.client = (
                message.client or "localhost"
            )  # Its From was not its user's, so it must not be signed.
        return [self._arrivals.arrival(copy, content, addressees)]
