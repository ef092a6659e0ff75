"""Learns how fast a site will take mail, from what it takes and what it refuses.

1. Mail goes at full speed until refusals come close together. A lone one is retried at once and forgiven.
2. Then a run of refusals is on. One small probe at a time goes, at growing gaps, until one is taken.
3. The pace becomes a little less than what the site took since the run before. A first run may have been
   an outage, so the pace after it is only a trial, which climbs at once. If that run was brief and the
   site then takes as much again, it counts in a short window, and the pace stays near that window's.
4. A measured pace creeps up, then climbs ever faster until the next run. A costly run makes it creep longer.
5. A pace that the traffic no longer needs is forgotten.

Counts and paces are in messages, until the site shows that it counts recipients by taking part of a message.
"""

import math
from typing import Final

import msgspec

from relay.core.model import NEVER

# Telling a limit from stray errors.
_FORGIVEN: Final = 1 / 3  # Of a refusal, for each message taken. A limit refuses again sooner than that.
_STRAY_SHARE: Final = 0.06  # This share of a message's other recipients may be refused by chance.
_FIRST_DOUBT: Final = 3.5  # More unforgiven refusals than this start a run at a site that is not slowed,
_DOUBT: Final = 1.5  # and more than this at one that is.
_DOUBT_PER_STRAY: Final = 20  # Each 5% of stray errors makes a run need one more refusal.
_STRAY_MEMORY: Final = 200  # That share is averaged over this many.

# Probing. Times are in seconds.
_FIRST_GAP: Final = 0.1
_BACKOFF: Final = 0.5  # The gap between probes, as a share of the run so far.
_LONGEST_GAP: Final = 305.0  # It just outlasts a five-minute ban that each attempt renews.
_URGENT_GAP: Final = 27.0  # It leaves time to deliver within half a minute of the site allowing it.

# Choosing a pace.
_MARGIN: Final = 0.95  # Of the measured pace, so that the next run is some way off.
_BAN_MARGIN: Final = 0.85  # Of a pace that is only inferred, where being wrong shuts us out.
_DEEPEST_CUT: Final = 0.25  # One run may be bad luck, so it leaves about this share of the pace.
_SLOWEST: Final = 1 / 200  # The gap between messages stays shorter than the longest between probes.
_TRIAL_PACE: Final = 1.0  # The slowest trial. It clears a backlog in minutes after an outage.
_FEW: Final = 3  # A run that cost no more messages than this was only a wait for the next one's turn.
_BRIEF: Final = 8.0  # So, most likely, was a first run that was no longer than this.
_LEAST_WINDOW: Final = 0.5  # A shorter run is too brief for probes to measure.
_OUTAGE: Final = 30.0  # A longer run is an outage, if it is also far longer than the site's usual.
_RUSH: Final = 300.0  # What was taken in about this time before a first run is what brought it on.
_QUOTA_COUNT: Final = 100  # A site that takes this many in a rush, and then refuses for longer than
_QUOTA_RUN: Final = 1500.0  # this, has a quota. A trial would use it up and shut urgent mail out again.
_LONGEST_WINDOW: Final = 4200.0  # An hour, and the wait for a probe. A longer run teaches no pace.

# Speeding up.
_CREEP: Final = 0.1  # What the pace gains by creeping.
_REFUSED_SHARE: Final = 0.04  # It creeps until the last run's refusals are this share of the mail,
_OPEN_PER_SHUT: Final = 8  # and for this many times as long as the run lasted, in case it was a ban,
_CREEP_TIME: Final = (10.0, 7200.0)  # within these bounds.
_STEEPEST: Final = 0.05  # The most that one success adds to the pace.
_CLIMB_TIME: Final = 6.0  # A measured pace needs this long to grow e-fold, so that refusals come in time.
_TRIAL_TIME: Final = 60.0  # A trial pace grows e-fold in this time, or sooner after a short run.
_OUTGROWN: Final = 1000  # A pace that has grown this many times over shows that the limit is gone.
_FORGET: Final = 180.0  # How long a pace outlives the traffic that needs it.

_CATCH_UP: Final = 0.02  # Alarms ring a little late; without this, fast paces would fall short.
_BATCH_TIME: Final = 2.0  # One transaction carries at most the recipients of this many seconds.
_ANY_NUMBER: Final = 1_000_000


class Throttle(msgspec.Struct, omit_defaults=True):
    """What one site's refusals have taught us."""

    pace: float = 0.0  # How many may go each second; zero when the site is not slowed.
    base: float = 0.0  # The pace that the last run left.
    patience: float = 0.0  # How many must be taken before the pace stops creeping.
    trial: float = 0.0  # The time in which a trial pace grows e-fold; zero for a measured pace.
    window: float = 0.0  # How far back the site seems to count.

    last_start: float = 0.0
    due: float = 0.0  # When the next message or probe may go.
    quiet_until: float = 0.0  # The end of a wait that the site named.
    needed_until: float = 0.0  # When the pace is forgotten; zero while nothing holds mail back.
    seen: float = 0.0  # The latest time that we were told, to notice a clock that steps back.

    doubt: float = 0.0  # Refusals that are not yet forgiven.
    strays: float = 0.0  # The share of the mail that was refused and then forgiven.
    refusing: bool = False
    run_began: float = 0.0
    refused: int = 0  # In that run.
    last_run: float = 0.0  # How long the run before it lasted.

    counted_since: float = 0.0  # The end of the last run, or else the start of the traffic.
    taken: float = 0.0  # Since then. It fades over an hour while the site is not slowed.
    last_taken: float = 0.0  # Between the two runs before that.
    rush: float = 0.0  # What was taken just before the first run, which is about what the site saves up.
    window_pace: float = 0.0  # The limit, if a brief first run was the rest of a window. Zero if it was not.

    unexplained: bool = False  # The refusals do not speak of a rate, so a long run is taken for an outage.
    counts_recipients: bool = False
    size: float = 1.0  # Recipients in an average message.
    largest: int = 1  # The most that were taken in one.
    batch: float = _ANY_NUMBER  # The most to offer in one.

    def free_at(self, now: float, in_flight: int, *, urgent: bool) -> float:
        """When the next transaction may start. NEVER means after one of those in flight has ended."""
        if not self._holds(now):
            return now
        due = NEVER if self.refusing and in_flight else self.due
        if not urgent:
            return max(due, self.quiet_until)
        # A named wait is often a round guess, so urgent mail keeps probing, and flows once a probe is taken.
        return min(max(due, self.quiet_until) if self.refusing else due, self.last_start + _URGENT_GAP)

    def room(self, now: float) -> int:
        """The most recipients that the next transaction should carry."""
        if not self._holds(now):
            return _ANY_NUMBER
        if self.refusing or self.doubt >= 1:
            return 1 if self.counts_recipients else 2  # Two are enough to show what the site counts.
        if self.counts_recipients and self.pace:
            return max(1, int(min(self.batch, self.pace * _BATCH_TIME)))
        return self.largest_batch

    @property
    def largest_batch(self) -> int:
        return max(1, int(self.batch))

    def rate(self, now: float) -> float:
        """The recipients a second that the site is held to, or zero if it is not slowed."""
        if not self._holds(now):
            return 0.0
        if self.refusing or now < self.quiet_until:
            return 1 / max(_FIRST_GAP, max(self.due, self.quiet_until) - self.last_start)
        return self.pace * (1 if self.counts_recipients else self.size)

    def is_refusing(self, now: float) -> bool:
        return self._holds(now) and self.refusing

    def started(self, now: float, recipients: int, *, urgent: bool) -> None:
        """Urgent mail uses up the pace like any other."""
        self._holds(now)
        if self.pace and not self.refusing:
            gap = 1 / self.pace
            cost = min(self._count(recipients) * gap, _LONGEST_GAP)
            # Time lost to a refusal is made up. That costs nothing if it was a stray, and shows up a limit.
            earliest = now - _CATCH_UP - (gap if self.doubt else 0)
            self.due = min(max(self.due, earliest), now + gap) + cost
            # Traffic that fills half of the pace keeps it in mind.
            self._need(min(self.needed_until + 2 * cost, self.due + _FORGET))
        elif not self.refusing:
            self.rush *= math.exp((self.last_start - now) / _RUSH)
            self.taken *= math.exp((self.last_start - now) / _LONGEST_WINDOW)
            if self.rush < 0.5:
                self.counted_since = now
        self.last_start = self.seen = now

    def ended(self, now: float, began: float, taken: int, refused: int, wait: float = 0.0) -> None:
        """`refused` counts recipients refused in a way that may mean "too fast"; `wait` is what was named."""
        self._holds(now)
        self.seen, began = now, min(began, now)
        self._learn_sizes(taken, refused)
        taken, refused = self._count(taken), self._count(refused)
        if self.refusing and taken and self.run_began <= began and self.run_began < self.last_start:
            self._end_run(began, taken)
        else:
            self.taken += taken
            self.rush += 0 if self.pace else taken
            if not self.refusing:
                self._weigh(now, taken, refused if began >= self.run_began else 0, sure=wait > 0)
            elif refused and began > self.run_began:  # Those already under way say nothing new.
                self.refused += refused
                self._probe_later(now)
        if wait:
            self.quiet_until = max(self.quiet_until, now + wait)
            self._need(max(self.needed_until, self.quiet_until + _FORGET))

    def taken_freely(self, when: float, messages: int, recipients: int) -> None:
        """As `started` and `ended` for each of many messages, at a site that has refused nothing."""
        self.started(when, recipients, urgent=False)
        self.taken, self.rush = self.taken + messages, self.rush + messages
        self.largest = max(self.largest, recipients // messages)
        self.size += (recipients / messages - self.size) * (1 - 0.95**messages)

    def distrust_pace(self) -> None:
        """The runs that it was measured from may not have been a limit's."""
        self.pace = self.base = max(self.pace, _TRIAL_PACE)
        self.trial, self.window, self.due = _TRIAL_TIME, 0.0, min(self.due, self.seen)

    def _count(self, recipients: int) -> int:
        return recipients if self.counts_recipients else min(1, recipients)

    def _need(self, until: float) -> None:
        self.needed_until = max(until, self.quiet_until)

    def _learn_sizes(self, taken: int, refused: int) -> None:
        self.largest = max(self.largest, taken)
        if taken and not self.counts_recipients:
            self.size += (taken - self.size) / 20
        by_chance = _STRAY_SHARE * taken + (0 if self.counts_recipients or self.doubt else 1)
        if taken and refused > by_chance:
            if not self.counts_recipients:
                self.counts_recipients = True
                for name in _COUNTS:
                    setattr(self, name, getattr(self, name) * self.size)
            self.batch = max(1, min(self.batch / 2, taken))
        elif refused > 2 * self.largest:  # It may be more than the site ever takes at once.
            self.batch = min(self.batch, refused / 2)
        elif self.batch < _ANY_NUMBER:
            self.batch += taken / 100  # So slowly that overshooting again costs about 1%.

    def _weigh(self, now: float, taken: int, refused: int, *, sure: bool) -> None:
        """Start a run if the refusals are too close together, or else speed up."""
        self.doubt += refused
        forgiven = min(self.doubt, _FORGIVEN + (taken - 1) * _STRAY_SHARE) if taken else 0
        self.doubt -= forgiven
        self.strays = self.strays * (1 - 1 / _STRAY_MEMORY) ** taken + forgiven / _STRAY_MEMORY
        if sure or self.doubt > (_DOUBT if self.pace else _FIRST_DOUBT) + _DOUBT_PER_STRAY * self.strays:
            self.refusing, self.run_began, self.refused = True, now, math.ceil(self.doubt)
            self._probe_later(now)
        elif self.pace:
            self.due -= refused / self.pace
            self.pace *= 1 + self._step() * taken
            if self.trial and self.taken > 2 * _FEW:  # So the wait earned more than one message's turn.
                self.pace = max(self.pace, self.window_pace * _MARGIN)
            if self.pace > _OUTGROWN * self.base:
                self.pace = 0.0

    def _step(self) -> float:
        """The share by which one success raises the pace."""
        if self.trial:
            return min(1 / (self.pace * self.trial), _STEEPEST)
        # The fifth power is next to nothing until patience has nearly run out, and then takes over.
        step = (_CREEP + (self.taken / self.patience) ** 5 / 2) / self.patience
        return min(step, 1 / (self.pace * max(_CLIMB_TIME, self.window)), _STEEPEST)

    def _probe_later(self, now: float) -> None:
        least = 1 / self.pace if self.pace else _FIRST_GAP
        if self.pace and self.taken <= _FEW:  # The last run has barely ended, so this one may be as long.
            least = max(least, self.last_run * _BACKOFF)
        self.due = now + min(max(least, (now - self.run_began) * _BACKOFF), _LONGEST_GAP)
        self._need(max(self.due, self.quiet_until) + _FORGET)

    def _end_run(self, now: float, taken: int) -> None:
        run, busy = max(now - self.run_began, 0.001), max(self.run_began - self.counted_since, 0.001)
        first = not self.pace or run > _LONGEST_WINDOW
        pace, self.trial = self._first_pace(run, busy) if first else self._next_pace(run, busy)
        if first:
            self.window_pace = self.rush / (busy + run) if _LEAST_WINDOW < run < _BRIEF else 0.0
        elif self._fits_window(run, busy):
            pace = max(pace, self.window_pace)
        else:
            self.window_pace = 0.0
        self.pace = self.base = max(pace * _MARGIN, _SLOWEST)
        # A window is no shorter than its run, and takes the whole of it to fill. An outage fills nothing.
        filling = self.rush if first else 0 if self.trial else self.taken
        self.window = max(self.window * 0.8, min(run, filling / self.pace))
        shortest, longest = _CREEP_TIME
        self.patience = max(
            self.refused / max(_REFUSED_SHARE - self.strays, _REFUSED_SHARE / 2),
            self.pace * min(max(run * _OPEN_PER_SHUT, 3 * self.window, shortest), longest),
        )
        self.last_taken, self.last_run = self.taken, run
        self.counted_since, self.taken = now, taken
        self.refusing, self.doubt = False, 0.0
        self.due = now + min(taken / self.pace, _LONGEST_GAP)
        self._need(max(self.due, self.quiet_until) + _FORGET)

    def _fits_window(self, run: float, busy: float) -> bool:
        """Whether this run came only from going faster than `window_pace`, now or within the last window."""
        is_echo = not self.trial and busy + run < self.window
        filled_again = self.pace > self.window_pace and self.taken >= self.rush * _MARGIN
        return is_echo or (filled_again and run < _BRIEF)

    def _first_pace(self, run: float, busy: float) -> tuple[float, float]:
        """The pace and its `trial`, after a run with no earlier one to measure from."""
        period = min(busy, _RUSH) + run
        was_rush = self.rush >= max(_QUOTA_COUNT, self.taken / 3)
        if was_rush and _QUOTA_RUN < run < _LONGEST_WINDOW and not self.unexplained:
            return self.taken / period, 0.0
        guess = self.rush / period
        if run < _BRIEF:  # The wait may have earned the whole rush again or just one, so go between.
            guess = min(guess, math.sqrt(self.rush) / run)
        return max(guess, _TRIAL_PACE), min(run / 2, _TRIAL_TIME)

    def _next_pace(self, run: float, busy: float) -> tuple[float, float]:
        """The pace and its `trial`, after a run at a site that was already slowed."""
        average = self.taken / (busy + run)
        costly = run * average > _FEW
        if run > max(_OUTAGE, 4 * self.last_run, 4 * self.window, _FEW / self.base):
            return self.base, _TRIAL_TIME  # Its limit never shut us out for long, so this was an outage.
        if costly and math.isclose(self.taken, self.last_taken, rel_tol=0.05):
            return average, 0.0  # The same number twice over is the size of a window.
        if busy + run < self.window:  # A sliding window echoes earlier bursts, so part of one says little.
            return self.base + (min(average, self.pace) - self.base) * (busy + run) / self.window, 0.0
        # A ban wastes allowance, so the limit lies between the average and the speed that brought the run on.
        pace = max(math.sqrt(average * min(self.pace, self.taken / busy)), self.pace * _DEEPEST_CUT)
        if self.pace > self.base * (1 + 2 * _CREEP):
            # The average lags behind a climb. The pace passed the limit when the site's savings began to
            # drain, and the larger they are and the steeper the climb, the further it has overshot since.
            climbed = self.rush * self._step()
            passed_at = self.pace * math.exp(-math.sqrt(2 * climbed) - climbed / 3)
            pace = max(pace, passed_at * (_BAN_MARGIN if costly else 1))
        # Between two long runs a site took next to nothing: it may be failing, and then recover for good.
        return pace, self.trial if self.taken <= _FEW and run > _OUTAGE else 0.0

    def _holds(self, now: float) -> bool:
        """Whether mail may be held back. This is also where the passing of time takes effect."""
        if now < self.seen:  # The clock stepped back, so every time that we keep moves with it.
            step = now - self.seen
            for name in _TIMES:
                if when := getattr(self, name):
                    setattr(self, name, when + step)
        if self.needed_until and now > self.needed_until:
            self.pace = self.window = self.due = self.quiet_until = self.needed_until = self.doubt = 0.0
            self.rush = 0.0 if self.refusing else min(self.taken, self.base * _RUSH)
            self.refusing, self.batch = False, _ANY_NUMBER
        return bool(self.needed_until)


_TIMES: Final = ("last_start", "due", "quiet_until", "needed_until", "seen", "run_began", "counted_since")
_COUNTS: Final = ("pace", "window_pace", "base", "patience", "taken", "last_taken", "rush")
