import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from tests.users.parts import KEY, OTHER_KEY, Operator


class Endpoints(ThreadingHTTPServer):
    """Takes a POST at any path that is not in `down`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.posts, self.down = f"http://127.0.0.1:{self.server_port}", defaultdict(list), set()

    def told(self, path):
        events = [event for body, _ in self.posts[path] for event in json.loads(body)["events"]]
        return [(event.get("user"), event["type"]) for event in events]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, is_down = self.rfile.read(int(self.headers["Content-Length"])), self.path in self.server.down
        if not is_down:
            self.server.posts[self.path].append((body, dict(self.headers)))
        self.send_response(500 if is_down else 204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hooks():
    with Endpoints() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def sent_by(name):
    return [(name, "accepted"), (name, "delivered")]


def test_a_webhook_in_the_file_can_be_limited_to_some_users(hooks, start_relay):
    admin = Operator(relay := start_relay(webhooks=[{"url": f"{hooks.url}/some", "users": ["a", "c"]}]))
    for name in "abc":
        admin.free_user(name).submit()
        relay.send()
        relay.settle()
    admin.post("/v1/users/a/suspend")
    admin.post("/v1/users/b/suspend")
    relay.settle()
    assert hooks.told("/some") == [*sent_by("a"), *sent_by("c"), ("a", "user_suspended")]


def test_each_user_gets_its_own_events_once_however_another_endpoint_does(hooks, start_relay, engine):
    admin = Operator(relay := start_relay(store=engine.get("store", {}) | {"key": KEY}))
    a, b = admin.free_user("a"), admin.free_user("b")
    a.submit()
    relay.settle()
    secrets = {
        name: admin.put(f"/v1/users/{name}/webhook", url=f"{hooks.url}/{name}")["secret"] for name in "ab"
    }
    hooks.down.add("/b")
    for user in (b, a):
        user.submit()
        relay.settle()
    assert (hooks.told("/a"), hooks.told("/b")) == (sent_by("a"), [])
    assert b.get("/v1/users/b")["webhook"]["error"] == "it answered 500"
    relay.restart()
    relay.settle()
    assert admin.put("/v1/users/b/webhook", url=f"{hooks.url}/new")["secret"] is None
    relay.settle()
    assert (hooks.told("/a"), hooks.told("/new")) == (sent_by("a"), sent_by("b"))
    Webhook(secrets["b"]).verify(*hooks.posts["/new"][0])
    admin.delete("/v1/users/a/webhook")
    a.submit()
    relay.settle()
    assert hooks.told("/a") == sent_by("a")


def test_events_wait_for_a_secret_that_cannot_be_decrypted_and_outlast_history(hooks, start_relay):
    admin = Operator(
        relay := start_relay(store={"key": KEY}, retention={"history": "1m", "failed_bodies": "1m"})
    )
    a = admin.free_user("a")
    admin.put("/v1/users/a/webhook", url=f"{hooks.url}/a", events=["delivered"])
    relay.restart(store={"key": OTHER_KEY})
    a.submit()
    relay.advance("5m")
    relay.send()
    relay.advance("5m")
    assert not hooks.posts
    admin.post("/v1/store/rekey", old_key=KEY)
    relay.settle()
    assert hooks.told("/a") == [("a", "delivered")]
