from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.admin.api import Api
from tests.cli.conftest import cli  # noqa: F401
from tests.users.parts import KEY, OTHER_KEY, Customer, Operator


@pytest.fixture
def pair(start_relay, postgres):
    store = {"url": postgres.new_database(), "key": KEY}
    return [Operator(start_relay(store=store, frozen=False)) for _ in range(2)]


def test_changes_and_quotas_hold_on_every_relay(pair):
    first, second = pair
    assert first.token == second.token
    here = first.customer("a", rate="50/h")
    there = Customer(second.url, here.token, here.sender)
    second.relay.until(lambda: there.request("GET", "/v1/domains/a.test").status == 200)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda user: user.status_of(20), [here, there] * 4)) == [202] * 2 + [429] * 6
    first.relay.until(lambda: len(first.relay.sink.delivered + second.relay.sink.delivered) == 40)
    assert all(first.signers(mail) for mail in first.relay.mail + second.relay.mail)
    second.post("/v1/users/a/suspend")
    first.relay.until(lambda: here.status_of(20) == 403)
    first.delete("/v1/users/a")
    second.relay.until(lambda: there.status_of(20) == 401)


def test_two_relays_that_change_at_once_lose_nothing_and_give_a_domain_to_one_user(pair):
    for name in "ab":
        pair[0].put(f"/v1/users/{name}")
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda admin: admin.post("/v1/users/a/tokens")["id"], pair * 10))
        claims = [
            pool.submit(admin.request, "PUT", f"/v1/domains/{domain}", {"user": user})
            for admin, domain, user in zip(pair, ("shop.test", "news.shop.test"), "ab", strict=True)
        ]
    assert sorted(claim.result().status for claim in claims) == [200, 409]
    assert {token["id"] for token in pair[0].put("/v1/users/a")["tokens"]} == ids


def test_postgres_holds_no_key_without_store_key(start_relay, postgres):
    admin = Operator(start_relay(store={"url": postgres.new_database()}))
    reply = admin.request("PUT", "/v1/domains/shop.test", {})
    assert reply.status == 409 and "store.key" in reply.json["error"]


def test_a_backup_and_a_copy_to_postgres_keep_users_and_keys(start_relay, postgres, cli, tmp_path):  # noqa: F811
    admin = Operator(start_relay(data_dir="data"))
    shop = admin.customer("shop", rate="2/h")
    shop.submit()
    admin.relay.settle()
    cli.configure(data_dir="data")
    cli("backup", tmp_path / "backup")
    store = {"url": postgres.new_database()}
    cli.configure(data_dir="backup", store=store)
    assert "store.key" in cli("store", "copy", status=1).output
    cli.configure(data_dir="backup", store=store | {"key": KEY})
    cli("store", "copy")
    assert cli.rows("domains", "list")[0]["key_error"] == ""
    relay = start_relay(data_dir="backup", store=store | {"key": KEY})
    moved = Customer(relay.url, shop.token, shop.sender)
    assert (moved.status_of(2), moved.status_of(1)) == (429, 202)
    assert admin.signers(relay.wait_for_mail()) == list(admin.keys)


def test_the_admins_token_outlasts_restarts_and_changes_only_with_store_key(start_relay, postgres):
    store = {"url": postgres.new_database()}
    relay, tokens = start_relay(store=store), []
    for given in ({}, {}, {"key": KEY}, {"key": KEY}, {"key": OTHER_KEY}):
        relay.restart(store=store | given)
        tokens.append(relay.token)
        statuses = [Api(relay.url, token).request("GET", "/v1/status").status for token in tokens]
        assert statuses == [200 if token == relay.token else 401 for token in tokens]
    assert [tokens.index(token) for token in tokens] == [0, 0, 2, 2, 4]
