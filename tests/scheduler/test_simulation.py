"""Five days of every kind of trouble, against the real scheduler and store, and the five promises."""

import re
from collections import Counter
from random import Random

import pytest

from tests.scheduler.conftest import FULL, SLOW_DOWN, UNKNOWN, act

HOUR = 3600
LIFETIMES = {
    "urgent": HOUR,
    "transactional": 8 * HOUR,
    "notification": 24 * HOUR,
    "default": 120 * HOUR,
    "bulk": 120 * HOUR,
}
DOMAINS = ["healthy.test", "grey.test", "slow.test", "flaky.test", "dead.test", "full.test", "nodns.test"]


def make_world(relay, rng):
    sinks, began = {domain: relay.add_mx(domain) for domain in DOMAINS}, relay.now()
    grey, slow = sinks["grey.test"], sinks["slow.test"]
    first_seen = {}
    outages = [
        (start := began + rng.uniform(0, 100) * HOUR, start + rng.uniform(0.5, 9) * HOUR) for _ in range(6)
    ]
    emptied = {}

    def greylist(transaction):
        too_soon = relay.now() - first_seen.setdefault(transaction.recipient, relay.now()) < 600
        return (
            rng.choice(["450 4.2.0 Greylisted", "451 4.7.1 Greylisted for 10 minutes"]) if too_soon else None
        )

    def mailbox(transaction):
        if transaction.recipient.startswith("gone"):
            return UNKNOWN
        return (
            FULL
            if relay.now() < emptied.setdefault(transaction.recipient, began + rng.uniform(0, 300) * HOUR)
            else None
        )

    def flaky(_):
        return "421 4.3.2 Down" if any(start <= relay.now() < end for start, end in outages) else None

    grey.on("rcpt", greylist)
    slow.on("rcpt", lambda _: SLOW_DOWN if slow.mail and relay.now() - slow.mail[-1].time < 20 else None)
    sinks["full.test"].on("rcpt", mailbox)
    sinks["flaky.test"].on("greeting", flaky)
    sinks["flaky.test"].on("mail", flaky)
    sinks["dead.test"].on("greeting", "421 4.3.2 Down")
    relay.names.broken.add("nodns.test")
    return sinks


def test_the_promises_hold(start_relay):
    rng = Random(1)
    backoff = {"*": {"backoff": ["10s", "5m", "1h"]}}
    relay = start_relay(mx=True, seed=1, destinations=backoff, retention={"history": "30d"})
    sinks, sent, queue_ids = make_world(relay, rng), {}, []
    for burst in range(20):
        for number in range(8):
            mail_class = rng.choice(list(LIFETIMES))
            to = [
                f"{rng.choice(['u'] * 5 + ['gone'])}{burst}.{number}.{n}@{rng.choice(DOMAINS)}"
                for n in range(rng.randint(1, 3))
            ]
            queue_ids.append(relay.send(to, headers={"X-Relay-Class": mail_class}))
            sent |= dict.fromkeys(to, (relay.now(), relay.now() + LIFETIMES[mail_class]))
        relay.advance(rng.uniform(1, 6 * HOUR))
        for action in ("hold", "release", "retry", "cancel"):
            act(relay, action, *rng.sample(queue_ids, 1 if action == "cancel" else 3))
        if burst % 5 == 4:
            relay.restart()
    relay.advance("121h")

    rows = {row.address: row for row in relay.rows() if row.address in sent}
    states = Counter(row.state.value for row in rows.values())
    arrived = {
        address: mail.time for sink in sinks.values() for mail in sink.mail for address in mail.recipients
    }
    bounced = [
        address.decode()
        for mail in relay.sink.mail
        for address in re.findall(rb"Final-Recipient: rfc822; ?(\S+)\r\nAction: failed", mail.raw)
    ]
    # 1. Each ends, and a failure is told by a DSN.
    assert set(rows) == set(sent) and set(states) == {"delivered", "failed", "cancelled"}
    assert sorted(bounced) == sorted(address for address, row in rows.items() if row.state == "failed")
    assert sorted(a for sink in sinks.values() for a in sink.delivered) == sorted(
        a for a, r in rows.items() if r.state == "delivered"
    )
    # 2. Terminal is terminal: it is the last event of its recipient, and the only one of its kind.
    for address, row in rows.items():
        kinds = [event.type for event in relay.events(recipient=address) if event.type != "suppressed"]
        assert [kind for kind in kinds if kind in states] == [kinds[-1]] == [row.state]
        assert kinds.count("delayed") <= 1
    # 3. Nothing fails early without a 5xx.
    for address, row in rows.items():
        if row.state == "failed" and row.reply != UNKNOWN:
            assert (row.reason, row.finished) == ("expired", pytest.approx(sent[address][1], abs=0.01))
    # 4. The others' trouble never slowed the healthy domain.
    healthy = [address for address in sent if address.endswith("@healthy.test")]
    assert [arrived[address] for address in healthy] == [sent[address][0] for address in healthy]
    # 5. No attempt started after a lifetime.
    assert all(offer.time < sent[offer.recipient][1] for sink in sinks.values() for offer in sink.offers)
    assert relay.app.scheduler.backlog.total == 0
