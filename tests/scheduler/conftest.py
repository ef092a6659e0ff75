from collections import Counter

import pytest

from relay.core.model import Action
from tests.postgres import engine, postgres  # noqa: F401

OLD, NEW = "127.0.5.1", "127.0.5.2"  # Source addresses.
FULL = "452 4.2.2 Mailbox full"
UNKNOWN = "550 5.1.1 No such user"
SLOW_DOWN = "451 4.7.1 Rate limit exceeded, too many messages, slow down"
BLOCKED = "554 5.7.1 Client host [192.0.2.1] blocked using zen.spamhaus.org"


@pytest.fixture
def relay_settings():
    return {"mx": True}


def send_each(relay, recipients, sender="app@example.com", **steering):
    """One message for each, on one connection. `steering` has X-Relay-* values, such as Class="bulk"."""
    fields = "".join(f"X-Relay-{name.replace('_', '-')}: {value}\r\n" for name, value in steering.items())
    with relay.smtp() as client:
        for recipient in recipients:
            client.sendmail(sender, [recipient], f"{fields}Subject: Hello\r\n\r\nHello\r\n")


def people(count, domain="one.test", name="u"):
    return [f"{name}{n}@{domain}" for n in range(count)]


def times(sink, recipient):
    return [offer.time for offer in sink.offers if offer.recipient == recipient]


def act(relay, action, *queue_ids):
    ids = [row.id for queue_id in queue_ids for row in relay.rows(queue_id)]
    return relay.call(relay.app.scheduler.act, Action(action), ids)[:2]


def clients(relay, sink):
    """Of the mail that has come since the last call."""
    relay.settle()
    counts = Counter(mail.client for mail in sink.mail)
    sink.mail.clear()
    return counts


def greylist(sink):
    """As postgrey does: by client and recipient. Gives the pairs that it has seen."""
    seen = set()

    def answer(mail):
        is_new = (pair := (mail.client, mail.recipient)) not in seen
        seen.add(pair)
        return "450 4.2.0 Greylisted for 60 seconds" if is_new else None

    sink.on("rcpt", answer)
    return seen
