"""What can be wrong with a receiver, and how long each trouble may keep the mail that it concerns.

`due` is the oracle's bound for promise 6. Mail that no trouble concerns falls under promise 4.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from relay.config.defaults import CLASSES
from relay.config.settings import MailClass
from relay.core.pacing import retry
from relay.core.units import parse_duration
from tests.core.receivers import Bucket, Window

PROBE_GAP = 335  # The longest back-off step, with its jitter.
SLACK = 90  # For a backlog to drain, and for a restart.
URGENT = 32  # Half a minute, and the transaction itself.
CROWD = 10  # So many refused mailboxes show that the trouble is not theirs.


def own_step(mail):
    """The longest wait that the class's own schedule can give a message with so many refusals."""
    steps = [parse_duration(step) for step in CLASSES[mail.mail_class].get("retry", ())] or MailClass().retry
    return 1.2 * retry.step(steps, len(mail.refused))


@dataclass(kw_only=True)
class Trouble:
    words: str
    stage: str = "rcpt"
    trait: str = ""  # The attribute of the mail that it goes by. Without one, it concerns all mail.
    values: frozenset = frozenset()
    begins: float = 0.0
    ends: float = math.inf

    def concerns(self, mail):
        return not self.trait or getattr(mail, self.trait) in self.values

    def answer(self, stage, talk, now):
        applies = stage == self.stage and self.begins <= now < self.ends and self.concerns(talk.mail)
        return self.words if applies and self.refuses(talk, now) else None

    def refuses(self, talk, now):
        return True

    def due(self, mail, concerned):
        """After an outage or a block: at the next probe, or at the message's own next retry."""
        if mail.sent + SLACK < self.begins:
            return mail.sent + SLACK
        is_crowd = sum(self.begins <= one.sent < self.ends for one in concerned) >= CROWD
        follows_probes = is_crowd and not self.trait and (mail.is_urgent or not mail.refused)
        wait = PROBE_GAP if follows_probes else max(PROBE_GAP, own_step(mail))
        return max(mail.sent, self.ends + wait) + SLACK


@dataclass(kw_only=True)
class Outage(Trouble):
    """Open connections fail too."""

    def answer(self, stage, talk, now):
        if self.stage == "greeting" and stage == "mail" and self.begins <= now < self.ends:
            return "421 4.3.2 Shutting down"
        return super().answer(stage, talk, now)

    def due(self, mail, concerned):
        timeout = 600 * (self.words == "(silence)")  # RFC 5321 §4.5.3.2
        return super().due(mail, concerned) + timeout


@dataclass(kw_only=True)
class WayRound(Trouble):
    """One host, route or source address fails, and there is another that works."""

    hosts: frozenset = frozenset()
    source: str = ""

    def refuses(self, talk, now):
        return talk.host in self.hosts or (self.source and talk.source == self.source)

    def due(self, mail, concerned):
        return mail.sent + SLACK


@dataclass(kw_only=True)
class Greylisting(Trouble):
    wait: float
    first_seen: dict = field(default_factory=dict)

    def refuses(self, talk, now):
        triple = talk.source, talk.mail.sender_domain, talk.mail.recipient
        return now < self.first_seen.setdefault(triple, now) + self.wait

    def due(self, mail, concerned):
        """One wait and a few probes to find out, and one more wait to be let in."""
        return mail.sent + 2 * self.wait + 2 * PROBE_GAP + max(min(own_step(mail), 1440), self.wait) + SLACK


@dataclass(kw_only=True)
class Passing(Trouble):
    """Each refused message follows its own schedule, and no other waits."""

    def due(self, mail, concerned):
        last = max(mail.refused, default=mail.sent)
        return last + SLACK + (own_step(mail) if mail.refused else 0)


@dataclass(kw_only=True)
class Strays(Passing):
    share: float
    chance: Random

    def refuses(self, talk, now):
        return self.chance.random() < self.share


@dataclass(kw_only=True)
class BusyMailbox(Passing):
    limit: Window

    def refuses(self, talk, now):
        return not self.limit.takes(now)


@dataclass(kw_only=True)
class FewConnections(Trouble):
    most: int

    def refuses(self, talk, now):
        return talk.receiver.connections >= self.most

    def due(self, mail, concerned):
        return mail.sent + SLACK + 3 * len(concerned) * 0.2


@dataclass(kw_only=True)
class Limit(Trouble):
    """A hidden limit on the pace of all the mail that it concerns together."""

    limit: Bucket | Window
    rate: float
    imposed: float  # The longest that it can keep any sender waiting.
    shuts_door: bool = False  # For a moment after each refusal, it refuses at the greeting too.
    shut_until: float = 0.0
    by_user: Counter | None = None

    def answer(self, stage, talk, now):
        if stage == "greeting" and now < self.shut_until:
            return self.words
        return super().answer(stage, talk, now)

    def refuses(self, talk, now):
        if self.limit.takes(now):
            return False
        if self.shuts_door:
            is_window = isinstance(self.limit, Window)
            self.shut_until = self.limit.expiries[0] if is_window else now + 0.5 / self.rate
        return True

    def due(self, mail, concerned):
        """Urgent mail goes when the receiver allows. Other mail gets half of its user's share of the pace."""
        if mail.is_urgent:
            return mail.sent + self.imposed + URGENT + 3 / self.rate
        self.by_user = self.by_user or Counter(one.user for one in concerned)
        ahead = sum(min(count, self.by_user[mail.user]) for count in self.by_user.values())
        # A message that was among the first few refused may follow its own schedule.
        own_retry = mail.refused[-1] + own_step(mail) if mail.refused else 0
        return max(mail.sent + 2 * (ahead + 20) / self.rate + 2 * self.imposed, own_retry) + SLACK
