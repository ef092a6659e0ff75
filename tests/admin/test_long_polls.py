import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from relay.admin.operations import long_poll
from relay.store.store import Store


def waiting(relay):
    return len(relay.app.operations.polls._waiting)


def open_poll(relay, query="", request="GET /v1/events?wait=5m&", body=""):
    client = socket.create_connection(("127.0.0.1", urlsplit(relay.url).port))
    fields = f"Host: x\r\nAuthorization: Bearer {relay.token}\r\nContent-Length: {len(body)}\r\n"
    client.sendall(f"{request}{query} HTTP/1.1\r\n{fields}\r\n{body}".encode())
    return client


@pytest.mark.parametrize(
    ("start", "body"),
    [
        ("GET /v1/events?wait=5m&type=failed", ""),
        ("GET /v1/captured?wait=5m", ""),
        ("POST /v1/drain", '{"wait":"5m"}'),
    ],
)
def test_a_poll_ends_when_its_client_goes(relay, api, start, body):
    api.post("/v1/destinations/pause", destination="*")
    api.submit()
    with open_poll(relay, request=start, body=body):
        relay.until(lambda: waiting(relay))
    relay.until(lambda: not waiting(relay))


def test_a_commands_poll_ends_when_it_goes(relay, monkeypatch):
    monkeypatch.chdir(relay.app.queue.store.folder.path)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("control.sock")
        client.sendall(b'{"operation": "events.list", "request": {"wait": "5m"}}\n')
        relay.until(lambda: waiting(relay))
    relay.until(lambda: not waiting(relay))


def test_mail_wakes_only_the_polls_that_it_concerns(relay, api, monkeypatch):
    filters, read = [], Store.read_events

    def noting(store, **given):
        filters.extend(given.get("users", ()))
        return read(store, **given)

    monkeypatch.setattr(Store, "read_events", noting)
    with open_poll(relay, "user=other"), ThreadPoolExecutor() as threads:
        page = threads.submit(api.get, "/v1/events", type="delivered", wait="1m")
        relay.until(lambda: waiting(relay) == 2)
        name = api.submit()
        assert [event["queue_id"] for event in page.result(10)["events"]] == [name]
    assert filters.count("other") == 1


def test_too_many_polls_leave_room_for_other_requests(relay, api, monkeypatch):
    monkeypatch.setattr(long_poll, "MOST_POLLS", 1)
    with open_poll(relay):
        relay.until(lambda: waiting(relay))
        assert api.request("GET", "/v1/events?wait=5m").status == 503
        assert api.get("/v1/events")["events"] == []
