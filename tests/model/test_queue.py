"""The real store and scheduler beside a model of the queue that fits on a page.

Without jitter, and with refusals that are only about a mailbox, the model knows the very second of each
attempt, so the two must agree on everything after every step.
"""

import os
import re
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from relay.core.units import format_time
from relay.testing.local import LocalRelay
from scripts.campaign.delays import delay_store_calls
from tests.postgres import postgres  # noqa: F401
from tests.scheduler.conftest import FULL, UNKNOWN, act

pytestmark = pytest.mark.timeout(600)  # Each takes seconds, but ten times as long on a crowded machine.

MINUTE, HOUR, DAY = 60, 3600, 86400
NEVER = float("inf")
# No sum of steps meets a notice or a lifetime, at which the order of the two would be a matter of chance.
CLASSES = {
    "quick": {"lifetime": HOUR, "step": 7 * MINUTE + 0.25, "notice": 30 * MINUTE + 0.125, "attempts": 0},
    "patient": {"lifetime": 2 * DAY, "step": 5 * HOUR + 0.25, "notice": 4 * HOUR + 0.125, "attempts": 0},
    "impatient": {"lifetime": DAY, "step": 11 * MINUTE + 0.25, "notice": 2 * DAY, "attempts": 3},
}
ADDRESSES = ["ana@one.test", "bo@one.test", "cy@two.test"]
SENDERS = ["app@example.com", "shop@example.com", ""]
UNFINISHED = ("queued", "held")


@dataclass
class Row:
    queue_id: str
    sender: str
    address: str
    rules: dict
    replace_key: str | None
    begins: float
    due: float
    notice: float
    expires: float
    state: str = "queued"
    attempts: int = 0
    events: list = field(default_factory=lambda: ["accepted"])

    @property
    def next_moment(self):
        return min(self.due, self.notice, self.expires) if self.state in UNFINISHED else NEVER

    def move(self, state, event=None):
        self.state = state
        self.events.append(event or state)

    def play(self, now, reply):
        if now >= self.expires:
            self.move("failed")
        elif now >= self.notice:
            self.notice = NEVER
            self.move(self.state, "delayed")
        else:
            self._attempt(now, reply)

    def act(self, action, now):
        if action == "cancel" and self.state in UNFINISHED:
            self.move("cancelled")
        elif (action, self.state) == ("hold", "queued"):
            self.due = NEVER
            self.move("held")
        elif (action, self.state) == ("release", "held"):
            self.due = max(now, self.begins)
            self.move("queued", "released")
        elif (action, self.state) == ("retry", "queued"):
            self.due = min(self.due, max(now, self.begins))

    def _attempt(self, now, reply):
        self.attempts += 1
        if reply is None:
            self.move("delivered")
        elif reply is UNKNOWN or self.attempts == self.rules["attempts"]:
            self.move("failed")
        else:
            self.due, last_try = now + self.rules["step"], self.expires - MINUTE
            if now < last_try and self.due >= self.expires:
                self.due = last_try
            self.move("queued", "deferred")


def class_settings(rules):
    return {
        "lifetime": f"{rules['lifetime']}s",
        "retry": [f"{rules['step']}s"],
        "delay_notice": f"{rules['notice']}s",
        "max_attempts": rules["attempts"],
        "jitter": 0,
    }


class Queue(RuleBasedStateMachine):
    def __init__(self, **more):
        super().__init__()
        self.more = more
        self.folder = Path(tempfile.mkdtemp())
        self.relay = self.make_relay(
            mx=True,
            classes={name: class_settings(rules) for name, rules in CLASSES.items()},
            suppression={"enabled": False},
            retention={"history": "100d"},
            http={"address": False},
        )
        self.rows, self.keys, self.replies = [], {}, dict.fromkeys(ADDRESSES, FULL)
        self.hosts = [self.relay.add_mx(domain) for domain in ("one.test", "two.test")]
        for host in self.hosts:
            host.on("rcpt", lambda transaction: self.replies[transaction.recipient])

    def make_relay(self, **settings):
        return LocalRelay(self.folder, **settings, **self.more)

    def teardown(self):
        self.relay.close()
        shutil.rmtree(self.folder)

    def play(self, since):
        """What falls due between then and now."""
        for row in self.rows:
            while row.next_moment <= self.relay.now():
                row.play(max(since, row.next_moment), self.replies[row.address])

    @rule(
        sender=st.sampled_from(SENDERS),
        to=st.lists(st.sampled_from(ADDRESSES), min_size=1, unique=True),
        mail_class=st.sampled_from(list(CLASSES)),
        key=st.sampled_from([None, "k"]),
        replace_key=st.sampled_from([None, None, "r"]),
        wait=st.sampled_from([0, 0, 20 * MINUTE]),
        times=st.integers(1, 2),
    )
    def submit(self, sender, to, mail_class, key, replace_key, wait, times):
        now, rules = self.relay.now(), CLASSES[mail_class]
        begins = now + wait
        steering = {"Class": mail_class, "Idempotency-Key": key, "Replace-Key": replace_key}
        steering["Send-At"] = wait and format_time(begins)
        headers = {f"X-Relay-{name}": value for name, value in steering.items() if value}
        for _ in range(times):
            queue_id = self.relay.send(to, sender=sender, headers=headers)
            self.relay.settle()
            first, until = self.keys.get((sender, key, frozenset(to)), ("", 0))
            alive = any(
                row.queue_id == first and row.state not in ("failed", "cancelled") for row in self.rows
            )
            if key and now < until and alive:
                assert queue_id == first
                continue
            assert queue_id not in {row.queue_id for row in self.rows}
            self.keys[sender, key, frozenset(to)] = queue_id, now + DAY
            for row in self.rows:
                if (
                    replace_key
                    and (row.sender, row.replace_key) == (sender, replace_key)
                    and row.address in to
                ):
                    row.act("cancel", now)
            moments = begins, begins, begins + rules["notice"], begins + rules["lifetime"]
            self.rows += [Row(queue_id, sender, address, rules, replace_key, *moments) for address in to]
            self.play(now)

    @rule(address=st.sampled_from(ADDRESSES), reply=st.sampled_from([None, FULL, UNKNOWN]))
    def mailbox_changes(self, address, reply):
        self.replies[address] = reply

    @precondition(lambda self: self.rows)
    @rule(action=st.sampled_from(["hold", "release", "retry", "cancel"]), newest=st.integers(1, 4))
    def operator_acts(self, action, newest):
        self.act_on(action, newest)
        self.relay.settle()
        self.play(self.relay.now())

    def act_on(self, action, newest):
        queue_ids = {row.queue_id for row in self.rows[-newest:]}
        act(self.relay, action, *queue_ids)
        for row in self.rows:
            if row.queue_id in queue_ids:
                row.act(action, self.relay.now())

    @rule(seconds=st.sampled_from([1, 8 * MINUTE, 31 * MINUTE, 6 * HOUR, 25 * HOUR]))
    def time_passes(self, seconds):
        since = self.relay.now()
        self.relay.advance(seconds)
        self.play(since)

    @rule(away=st.sampled_from([0, 8 * MINUTE, 2 * HOUR]))
    def restart(self, away):
        self.relay.stop()
        self.relay.advance(away)
        self.relay.start()
        self.relay.settle()
        self.play(self.relay.now())

    @rule(connections=st.integers(1, 3), recipients=st.integers(1, 3))
    def reload(self, connections, recipients):
        self.relay.reload(
            delivery={"connections": connections}, destinations={"*": {"recipients_per_message": recipients}}
        )
        self.relay.settle()

    @invariant()
    def rows_and_events_agree(self):
        stored = {(f"{row.message.id:016X}", row.address): row for row in self.relay.rows()}
        events = self.relay.events()
        for row in self.rows:
            own = [e.type for e in events if (e.queue_id, e.recipient) == (row.queue_id, row.address)]
            real = stored.pop((row.queue_id, row.address))
            assert (real.state, real.attempts, Counter(own)) == (row.state, row.attempts, Counter(row.events))
            assert row.state in UNFINISHED or own[-1] == row.state
        assert all(row.message.options.is_report and row.state == "delivered" for row in stored.values())

    @invariant()
    def each_delivery_and_each_report_arrived_once(self):
        arrived = [address for host in self.hosts for address in host.delivered]
        assert sorted(arrived) == sorted(row.address for row in self.rows if row.state == "delivered")
        reported = [
            (mail.recipients[0], *told)
            for mail in self.relay.sink.mail
            for told in re.findall(r"Final-Recipient: rfc822; ?(\S+)\r\nAction: (\w+)", mail.raw.decode())
        ]
        owed = [(row.sender, row.address, kind) for row in self.rows for kind in row.events if row.sender]
        assert sorted(reported) == sorted(told for told in owed if told[2] in ("failed", "delayed"))

    @invariant()
    def nothing_is_stuck_in_memory(self):
        self.check_memory()

    def check_memory(self):
        backlog = self.relay.app.scheduler.backlog
        assert backlog.total == sum(row.state in UNFINISHED for row in self.rows)
        assert not any(lane.waiting or lane.busy or lane.loading for lane in backlog.lanes.values())


def play(make, examples):
    """MODEL_EXAMPLES makes a longer run."""
    examples = int(os.environ.get("MODEL_EXAMPLES", examples))
    chosen = settings(
        max_examples=examples,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # Real threads do not fail twice in the same way, which shrinking needs.
    )
    run_state_machine_as_test(make, settings=chosen)


def test_one_relay_agrees_with_the_model():
    play(Queue, examples=10)


@pytest.mark.parametrize("shared", [False, True], ids=["sqlite", "postgres"])
def test_it_does_so_however_late_the_store_answers(monkeypatch, request, shared):
    delay_store_calls(Random(1), 0.005, monkeypatch.setattr)
    server = request.getfixturevalue("postgres") if shared else None
    play(lambda: Queue(store={"url": server.new_database()}) if server else Queue(), examples=3)
