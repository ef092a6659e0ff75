import contextlib
import socket
import time
import tracemalloc

import pytest

from tests.intake.client import ENVELOPE, STRANGERS


@pytest.mark.relay(limits={"message_size": 1000})
def test_the_size_limit_is_exact_and_leaves_the_connection_usable(relay, connect):
    client = connect(relay)
    assert "SIZE 1000" in client.extensions
    assert client.ask("MAIL FROM:<> SIZE=1001").startswith("552 5.3.4")
    assert client.submit(b"\r\n" + b"x" * 997 + b"\r\n").startswith("552 5.3.4")
    assert client.codes(ENVELOPE + b"BDAT 1001\r\n" + b"x" * 1001 + b"BDAT 1 LAST\r\nx", 4)[2:] == [552, 503]
    assert client.submit(b"\r\n" + b"x" * 996 + b"\r\n").startswith("250")


@pytest.mark.relay(limits={"message_size": "100KB"})
@pytest.mark.parametrize(
    ("opening", "filler", "reply"),
    [
        (b"DATA\r\n", b"x", "552"),
        (b"DATA\r\n", b"\r\n", "552"),
        (b"DATA\r\n", b"\n", "552"),
        (b"NOOP ", b"x", "500"),
    ],
)
def test_what_is_past_a_limit_is_not_kept(relay, connect, opening, filler, reply):
    client, block = connect(relay), filler * (100_000 // len(filler))
    client.codes(ENVELOPE + opening, 2 + opening.count(b"\n"))
    tracemalloc.start()
    try:
        for _ in range(200):
            client.send(block)
        assert client.ask(b"\r\n.").startswith(reply)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.relay(limits={"message_size": "100KB"})
def test_a_message_without_end_is_cut_off(relay, connect, monkeypatch):
    client = connect(relay)
    client.send(b"BDAT 999999999999\r\n")
    assert client.rest() == [552]
    monkeypatch.setattr("relay.intake.smtp.conversation._MOST_DISCARDED", 1000)
    client = connect(relay)
    client.send(ENVELOPE + b"DATA\r\n" + b"x" * 101_010)
    assert client.rest() == [250, 250, 354, 552]


@pytest.mark.parametrize(
    ("field", "most", "reply"),
    [
        (b"X: y\r\n folded\r\n", 2000, "552 5.3.4 The message has more than 2000 header fields"),
        (b"Received: by x\r\n", 50, "554 5.4.6"),
        (b"X: " + b"y " * 2497 + b"y\r\n", 100, "552 5.3.4 The header fields are larger"),
    ],
    ids=["count", "hops", "size"],
)
def test_header_limits(relay, connect, field, most, reply):
    client = connect(relay)
    assert client.submit(field * most + b"\r\nHi\r\n").startswith("250")
    assert client.submit(field * (most + 1) + b"\r\nHi\r\n").startswith(reply)
    assert client.submit(field * most * 10).startswith("55")


def test_recipients_past_the_limit_get_452_and_the_rest_is_delivered(relay, connect):
    client = connect(relay)
    recipients = b"".join(b"RCPT TO:<u%d@example.net>\r\n" % n for n in range(1002))
    assert client.codes(b"MAIL FROM:<>\r\n" + recipients, 1003) == [250] * 1001 + [452] * 2
    client.submit(envelope=b"")
    relay.settle()
    assert len(set(relay.sink.delivered)) == len(relay.sink.delivered) == 1000


@pytest.mark.relay(
    limits={"connections": 10, "connections_per_client": 5}, listeners=[{"trusted_networks": ["127.0.0.1"]}]
)
def test_strangers_cannot_take_all_the_connections(relay, connect):
    def greetings(source, count):
        return [connect(relay, source=source, greet=False).reply()[:3] for _ in range(count)]

    first = connect(relay, source="127.0.0.2")
    assert greetings("127.0.0.2", 5) == ["220"] * 4 + ["421"]
    assert greetings("127.0.0.3", 5) == ["220"] * 4 + ["421"]
    assert greetings("127.0.0.1", 2) == ["220", "421"]
    first.close()
    relay.until(lambda: greetings("127.0.0.1", 1) == ["220"])


@pytest.mark.relay(limits={"connections": 10}, listeners=[{"proxy_from": ["127.0.0.1"]}])
def test_a_burst_through_a_balancer_gets_all_the_connections_that_there_are(relay, connect):
    burst = [connect(relay, greet=False) for _ in range(10)]
    surplus = [connect(relay, greet=False) for _ in range(15)]
    assert {client.reply()[:3] for client in surplus} == {"421"}
    for client in burst:
        client.send(b"PROXY TCP4 127.0.0.1 127.0.0.1 1 25\r\n")
    assert {client.reply()[:3] for client in burst} == {"220"}


@pytest.mark.relay(limits={"connections_per_client": 1}, listeners=[{"proxy_from": ["127.0.0.1"]}])
def test_an_ipv6_network_counts_as_one_client(relay, connect):
    headers = [b"PROXY TCP6 2001:db8:%b ::1 1 25\r\n" % end for end in (b":1", b":2", b"1::1")]
    assert [connect(relay, first=one, greet=False).reply()[:3] for one in headers] == ["220", "421", "220"]


@pytest.mark.relay(listeners=[STRANGERS])
def test_a_stranger_who_is_refused_again_and_again_is_dropped(relay, connect):
    client = connect(relay)
    client.send(b"MAIL FROM:<>\r\n" + b"RCPT TO:<a@example.net>\r\n" * 100)
    assert client.rest() == [250] + [550] * 20 + [421]


@pytest.mark.relay(limits={"idle": "100ms"})
@pytest.mark.parametrize("said", [b"", b"NOO", ENVELOPE + b"DATA\r\nHi", ENVELOPE + b"BDAT 5\r\nHi"], ids=len)
def test_a_silent_client_gets_421(relay, connect, said):
    client = connect(relay)
    client.send(said)
    assert client.rest()[-1] == 421


def trickle(client, piece, seconds):
    end = time.monotonic() + seconds
    with contextlib.suppress(ConnectionError):
        while time.monotonic() < end:
            client.send(piece)
            time.sleep(0.01)


@pytest.mark.relay(limits={"idle": "400ms"})
def test_a_slow_but_steady_message_outlasts_the_idle_limit(relay, connect):
    client = connect(relay)
    client.codes(ENVELOPE + b"DATA\r\n", 3)
    trickle(client, b"x\r\n", 0.6)
    assert client.code(".") == 250


@pytest.mark.relay(limits={"data_time": "50ms"})
@pytest.mark.parametrize(("opening", "piece"), [(b"DATA\r\n", b"x"), (b"", b"BDAT 1\r\nx")])
def test_a_trickle_ends_at_the_limit_for_one_message(relay, connect, opening, piece):
    client = connect(relay)
    client.send(ENVELOPE + opening)
    trickle(client, piece, 5)
    assert client.rest()[-1] == 421


@pytest.mark.relay(limits={"idle": "300ms"})
def test_a_client_that_never_reads_is_dropped_and_stops_no_other(relay, connect, monkeypatch):
    monkeypatch.setattr("relay.intake.smtp.channel._GRACE", 0.01)
    client = connect(relay)
    [conversation] = relay.app.listeners.conversations
    conversation.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with pytest.raises(ConnectionError):
        while True:
            client.send(b"EHLO x\r\n" * 10_000)
    relay.send()


@pytest.mark.relay(limits={"min_free_disk": "900TB"})
def test_a_short_disk_gives_452(relay, connect):
    assert connect(relay).ask("MAIL FROM:<>").startswith("452 4.3.1")
