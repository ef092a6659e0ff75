import asyncio
import json
import re
import socket

import pytest

from relay.admin.operations.caller import ADMIN
from tests.admin.api import MESSAGE, Api

pytestmark = pytest.mark.relay(
    users={"shop": {"token": "shop-token"}, "crm": {"token": "crm-token"}}, http={"metrics_token": "m-token"}
)


def routes(relay):
    operations = [
        (
            one.method,
            one.path.format(id="1", index="0", queue_id="0" * 16, address="a@b", name="crm", domain="a.test"),
        )
        for one in relay.app.operations.offered
    ]
    return [*operations, ("GET", "/metrics"), ("GET", "/v1/suppressions/export"), ("GET", "/v1/openapi.json")]


def test_only_the_health_check_is_open(relay, api):
    for token in (None, "wrong", api.token[:-1], "é"):
        assert {api.using(token).request(*route).status for route in routes(relay)} == {401}
    assert [api.using(None).request("GET", path).status for path in ("/healthz", "/livez")] == [200, 200]


def test_lesser_tokens_open_only_their_own_doors(relay, api):
    def opened(token):
        return {
            path for method, path in routes(relay) if api.using(token).request(method, path).status != 403
        }

    assert opened("m-token") == {"/metrics"}
    assert "/v1/openapi.json" in opened("shop-token")  # The rest is in tests/users/test_isolation.py.


def test_a_user_submits_as_itself_and_reads_only_its_own(relay, api):
    shop, crm = api.using("shop-token"), api.using("crm-token")
    name = shop.submit(user="crm")
    crm.submit("bo@example.net")
    assert shop.get(f"/v1/messages/{name}")["user"] == "shop"
    assert crm.request("GET", f"/v1/messages/{name}?user=shop").status == 404
    assert {event["recipient"] for event in crm.get("/v1/events", user="shop")["events"]} == {
        "bo@example.net"
    }
    assert crm.get("/v1/events", queue_id=name)["events"] == []


def test_a_user_is_not_told_a_reply_to_someone_elses_mail(relay, api):
    relay.sink.on("rcpt", lambda mail: f"451 4.7.1 <{mail.recipient}>: blocked using zen.spamhaus.org")
    for n in range(8):
        api.submit(f"secret{n}@example.net")
        relay.settle()
    shop = api.using("shop-token")
    for n in range(3):  # These use up the tries that its own mail gets.
        shop.submit(f"own{n}@example.net", lifetime="5s")
        relay.settle()
    for n in range(8):
        api.submit(f"secret.later{n}@example.net", **{"class": "urgent"})
    path = f"/v1/messages/{shop.submit(lifetime='15s')}"
    seen = shop.request("GET", path).body
    assert b"spamhaus" in seen
    relay.advance("16s")
    seen += shop.request("GET", path).body + shop.request("GET", "/v1/events?after=0").body
    relay.sink.on("rcpt")
    relay.advance("10m")
    bounces = [mail.raw for mail in relay.mail if not mail.sender]
    assert any(b"ana@example.net" in raw and b"spamhaus" in raw for raw in bounces)
    assert b"secret" not in seen + b"".join(bounces)


def test_the_made_token_is_private_and_outlives_a_restart(relay):
    token, file = relay.token, relay.app.http.access.token_file
    relay.restart()
    assert relay.token == token == file.read_text().strip() and file.stat().st_mode & 0o777 == 0o600


def test_a_missing_token_file_opens_nothing_until_it_is_there(start_relay, tmp_path):
    relay = start_relay(http={"token_file": "token"})
    api = Api(relay.url, " ")
    assert api.request("GET", "/v1/status").status == 401
    (tmp_path / "token").write_text("now-it-is\n")
    assert api.using("now-it-is").get("/v1/status")["running"]


@pytest.mark.parametrize(("headers", "status"), [
    ({"Sec-Fetch-Site": "same-origin"}, 202),
    ({"Origin": "http://HOST"}, 202),
    ({"Sec-Fetch-Site": "same-site"}, 403),
    ({"Sec-Fetch-Site": "cross-site", "Origin": "http://HOST"}, 403),
    ({"Origin": "http://elsewhere.example"}, 403),
    ({"Origin": "null"}, 403),
    ({}, 403),
])  # fmt: skip
def test_a_cookie_acts_only_from_our_own_pages(relay, api, headers, status):
    relay.app.http.access.by_cookie = lambda request: asyncio.sleep(0, ADMIN)
    headers = {name: value.replace("HOST", str(relay.app.http_address)) for name, value in headers.items()}
    reply = api.using(None).request("POST", "/v1/messages", MESSAGE, headers)
    assert reply.status == status and "Access-Control-Allow-Origin" not in reply.headers


def test_health_fails_while_mail_cannot_be_stored_and_clears_by_itself(relay, api):
    writer = relay.app.queue.store.writer
    relay.call(writer.run, lambda db: db.execute("PRAGMA query_only = ON"))
    assert api.request("POST", "/v1/messages", MESSAGE).status == 503
    reply = api.request("GET", "/healthz")
    assert reply.status == 503 and b"queue.db" not in reply.body
    assert "queue.db" in api.get("/v1/status")["problems"][0]
    relay.call(writer.run, lambda db: db.execute("PRAGMA query_only = OFF"))
    assert api.request("GET", "/healthz").status == 200
    relay.reload(limits={"min_free_disk": "9000TB"})
    assert api.request("GET", "/healthz").status == 503


def test_what_is_not_http_leaves_no_traceback(relay):
    with socket.create_connection(relay.app.http_address) as client:
        client.sendall(b"EHLO app.test\r\n\r\n")
        assert b" 400 " in client.recv(100)


def test_wrong_paths_methods_and_fields_are_named(api):
    assert "--dev" in api.request("POST", "/v1/dev/reset").json["error"]
    assert api.request("GET", "/v1/queue/cancel").headers["Allow"] == "POST"
    assert "domian" in api.request("GET", "/v1/queue?domian=x").json["error"]
    assert api.request("POST", "/v1/queue/cancel?domain=example.net", {"all": True}).status == 422


def test_the_description_covers_every_operation(relay, api):
    document = api.get("/v1/openapi.json")
    for operation in relay.app.operations.offered:
        assert document["paths"][operation.path][operation.method.lower()]["summary"] == operation.summary
    names = set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document)))
    assert "Submission" in names and names <= set(document["components"]["schemas"])
    assert "class" in {one["name"] for one in document["paths"]["/v1/queue"]["get"]["parameters"]}


def test_connections_past_the_limit_are_turned_away(relay, api, monkeypatch):
    monkeypatch.setattr("relay.admin.http.server._MOST_CONNECTIONS", 2)
    idle = [socket.create_connection(relay.app.http_address) for _ in range(2)]
    relay.settle()
    with pytest.raises(ConnectionError):
        api.get("/healthz")
    for connection in idle:
        connection.close()
    relay.settle()
    assert api.get("/healthz")["healthy"]
