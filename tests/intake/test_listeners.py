import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from relay.intake.smtp.listeners import CannotListen
from tests.intake.client import ENVELOPE, STRANGERS


@pytest.mark.relay(listeners=[{"class": "urgent"}, {"class": "bulk"}, STRANGERS])
def test_each_listener_has_its_own_class_and_trust(relay, connect):
    connect(relay, 0).submit()
    connect(relay, 1).submit()
    assert connect(relay, 2).codes(ENVELOPE, 2) == [250, 550]
    assert [event.mail_class for event in relay.events("accepted")] == ["urgent", "bulk"]


def test_every_client_of_a_burst_is_greeted(relay):
    with ExitStack() as clients:
        burst = [
            clients.enter_context(socket.create_connection((relay.host, relay.port), 10)) for _ in range(80)
        ]
        assert {client.recv(4) for client in burst} == {b"220 "}


def test_a_reload_drops_no_connection_and_applies_to_its_next_message(relay, connect):
    client = connect(relay)
    client.codes(ENVELOPE + b"DATA\r\nHalf", 3)
    relay.reload(listeners=[STRANGERS, {}])
    assert client.code("\r\n.") == 250
    assert client.codes(ENVELOPE, 2) == [250, 550]
    assert connect(relay, 1).submit().startswith("250")


def test_a_reload_that_cannot_listen_changes_nothing(relay, connect):
    with pytest.raises(CannotListen, match=r"another program has that port.*listeners\[1\]"):
        relay.reload(listeners=[STRANGERS, {"address": relay.sink.address}])
    with pytest.raises(CannotListen, match=r"while this relay has .*restart"):
        relay.reload(listeners=[STRANGERS, {"address": f"{relay.host}:{relay.port}"}])
    assert connect(relay).submit().startswith("250")


def test_a_reload_brings_a_new_certificate(start_relay, connect, pki):
    relay = start_relay(listeners=[{"tls": "implicit", "certificate": pki.file("old.test")}])
    relay.reload(listeners=[{"tls": "implicit", "certificate": pki.file("relay.test")}])
    assert connect(relay, tls=pki.verifying()).submit().startswith("250")


@pytest.mark.relay(stop_timeout="1h")
def test_a_stop_answers_the_message_on_its_way_and_dismisses_the_rest(relay, connect):
    idle, sending, chunking = connect(relay), connect(relay), connect(relay)
    sending.codes(ENVELOPE + b"DATA\r\nHalf", 3)
    chunking.codes(ENVELOPE + b"BDAT 1\r\nx", 3)
    with ThreadPoolExecutor() as threads:
        threads.submit(relay.stop)
        assert idle.rest() == [421]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((relay.host, relay.port))
        sending.send(b"\r\n.\r\n" + ENVELOPE)
        chunking.send(b"RSET\r\n")
        assert sending.rest() == chunking.rest() == [250, 421]
    relay.start()
    relay.settle()
    assert [mail.text for mail in relay.mail] == ["Half\n"]


@pytest.mark.relay(stop_timeout="50ms")
def test_a_stop_waits_only_so_long(relay, connect):
    client = connect(relay)
    client.codes(ENVELOPE + b"DATA\r\nHalf", 3)
    relay.stop()
    assert client.rest() == [421]
