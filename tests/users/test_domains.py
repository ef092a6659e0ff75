import time
from base64 import b64encode

import pytest

from relay.delivery.dkim import LOOK_EVERY, generate_key
from tests.admin.api import FULL
from tests.users.parts import KEY, OTHER_KEY, Customer, Operator


def dkim_names(domain):
    return [record["name"] for record in domain["records"] if record["purpose"] == "dkim"]


def key_file(admin, path, domain, **more):
    pem, admin.keys[f"s1._domainkey.{domain}"] = generate_key("ed25519")
    path.write_bytes(pem)
    return {"domain": domain, "selector": "s1", "key": str(path), **more}


def test_mail_waits_until_the_relay_finds_the_key_by_itself(relay, admin):
    shop = admin.user("shop")
    assert shop.status_of() == 403
    domain = admin.put("/v1/domains/Shop.Test.", user="shop")
    assert [record["purpose"] for record in domain["records"]] == ["dkim", "spf", "dmarc"]
    waiting, trusted = shop.submit(), relay.send("bo@example.net", sender="ops@shop.test")
    relay.send("other@example.net")
    relay.advance("1m")
    assert relay.sink.delivered == ["other@example.net"]
    kind, words = admin.waiting(waiting)
    assert kind == admin.waiting(trusted)[0] == "domain" and "shop.test is not verified" in words
    [held] = admin.get("/v1/status")["held_senders"]
    assert (held["kind"], held["name"], held["queued"]) == ("domain", "shop.test", 2)
    admin.publish("shop.test", verify=False)
    relay.advance("10s")
    assert [admin.signers(mail) for mail in relay.mail[1:]] == [dkim_names(domain)] * 2
    assert [row.attempts for row in relay.rows(waiting)] == [1]


def test_mail_that_expires_unverified_says_why(relay, admin):
    shop = admin.user("shop")
    admin.put("/v1/domains/shop.test", user="shop")
    shop.submit(lifetime="1m")
    relay.advance("2m")
    assert "not verified" in relay.events("failed")[0].reply
    assert [mail.recipients for mail in relay.mail] == [["app@shop.test"]]


def test_failing_dns_changes_nothing_but_a_withdrawn_key_stops_the_mail(relay, admin):
    shop = admin.customer("shop")
    [name] = admin.keys
    relay.names.broken.add(name)
    relay.advance("2h")
    checked = shop.post("/v1/domains/shop.test/verify")
    assert checked["verified"] and "DNS failed" in checked["records"][0]["problem"]
    relay.names.broken.clear()
    admin.set_text(name, "v=DKIM1; p=")
    relay.advance("1h")
    shop.submit()
    relay.settle()
    assert not relay.mail and "revoked" in shop.post("/v1/domains/shop.test/verify")["records"][0]["problem"]
    admin.publish("shop.test")
    assert admin.signers(relay.wait_for_mail()) == [name]


def test_spf_and_dmarc_are_checked_but_decide_nothing(admin):
    admin.customer("shop")
    admin.set_text("shop.test", "v=spf1 include:other.test -all")
    admin.set_text("_dmarc.shop.test", "v=DMARC1; p=reject")
    _, spf, dmarc = admin.post("/v1/domains/shop.test/verify")["records"]
    assert (spf["published"], spf["problem"]) == (False, "Add a:relay.test to the record that is there.")
    assert dmarc["published"]
    admin.set_text("shop.test", "v=spf1 include:other.test a:relay.test -all")
    assert all(record["published"] for record in admin.post("/v1/domains/shop.test/verify")["records"])


def test_a_rotation_leaves_no_message_unverifiable(relay, admin):
    shop = admin.customer("shop")
    relay.sink.on("rcpt", FULL, None, to="late@example.net")
    old, new = dkim_names(rotated := admin.post("/v1/domains/shop.test/rotate"))
    assert rotated["rotating"] and admin.post("/v1/domains/shop.test/rotate") == rotated
    shop.submit("ana@example.net late@example.net")
    relay.settle()
    assert not admin.publish("shop.test")["rotating"]
    relay.advance("61m")
    shop.submit()
    relay.settle()
    assert [admin.signers(mail) for mail in relay.mail] == [[old], [new, old], [new]]
    assert admin.get("/v1/domains/shop.test")["records"][0]["needed_until"]
    relay.call(relay.clock.advance, 7 * 86400)
    assert dkim_names(admin.post("/v1/domains/shop.test/verify")) == [new]


def test_the_old_key_carries_on_if_the_new_one_is_withdrawn(relay, admin):
    shop = admin.customer("shop")
    old, new = dkim_names(admin.post("/v1/domains/shop.test/rotate"))
    admin.publish("shop.test")
    relay.names.remove(new)
    relay.advance("3h")
    shop.submit()
    assert admin.signers(relay.wait_for_mail()) == [old]


@pytest.mark.relay(users={"any": {"token": "any"}})
def test_a_user_that_may_send_as_anyone_cannot_name_anothers_domain_in_an_unusual_from_field(relay, admin):
    def status_with(author):
        raw = b64encode(f"From: {author}\r\n\r\nHi\r\n".encode()).decode()
        return Customer(relay.url, "any", "app@any.test").status_of(raw=raw, subject="", text=None)

    admin.customer("shop")
    for author in ("x@any.test, y@SHOP.test", "x@any.test\r\nFrom: y@eu.shop.test", "y@shop.test."):
        assert status_with(author) == 403, author
    assert status_with("word\r\n " * 1700 + "<y@shop.test>") == 403
    assert status_with('x@any.test, "y@shop.test" <y@other.test>') == 202


def test_no_user_can_take_anothers_domain(relay, admin, tmp_path):
    relay.reload(dkim=[key_file(admin, tmp_path / "key", "mail.ours.test")], users={"any": {"token": "any"}})
    admin.free_user("listed")
    admin.user("a")
    b = admin.user("b", sender_domains=["*.test"])
    for name in ("b%C3%BCcher.test", "eu.shop.test"):
        admin.put(f"/v1/domains/{name}", user="a")
    for name in (
        "B%C3%9CCHER.test", "xn--bcher-kva.test.", "news.xn--bcher-kva.test", "shop.test", "listed.test",
        "mail.ours.test", "ours.test",
    ):  # fmt: skip
        assert admin.request("PUT", f"/v1/domains/{name}", {"user": "b"}).status == 409, name
    assert admin.request("PUT", "/v1/users/b", {"sender_domains": ["BÜCHER.test"]}).status == 409
    for user in (b, type(b)(b.url, "any", b.sender)):
        for sender in ("x@BÜCHER.test", "x@news.eu.shop.test"):
            assert user.status_of(**{"from": sender}) == 403
        assert user.status_of(raw="RnJvbTogeEBldS5zaG9wLnRlc3QNCg0KSGkNCg==", subject="", text=None) == 403
        assert user.status_of() == 202
    admin.put("/v1/domains/b.mail.ours.test", user="b")


@pytest.mark.parametrize(
    "name", ["test", "a..test", "%5B127.0.0.1%5D", "127.0.0.1", "*.a.test", "a." * 120 + "test"]
)
def test_what_is_no_domain_is_refused(admin, name):
    assert admin.request("PUT", f"/v1/domains/{name}", {}).status == 422


def test_a_subdomain_needs_a_pattern_and_is_signed_by_its_parent(relay, admin):
    shop = admin.customer("shop")
    assert shop.status_of(**{"from": "x@news.shop.test"}) == 403
    admin.put("/v1/users/shop", sender_domains=["*.shop.test"])
    shop.submit(**{"from": "x@news.shop.test"})
    assert admin.signers(relay.wait_for_mail()) == list(admin.keys)


def test_a_removed_domains_mail_goes_neither_unsigned_nor_with_its_next_owners_key(relay, admin):
    shop = admin.user("shop")
    admin.put("/v1/domains/shop.test", user="shop")
    waiting = shop.submit()
    admin.delete("/v1/domains/shop.test")
    relay.settle()
    admin.user("next")
    admin.put("/v1/domains/shop.test", user="next")
    admin.publish("shop.test")
    relay.advance("5m")
    assert not relay.mail and "may no longer send as shop.test" in admin.waiting(waiting)[1]


@pytest.mark.relay(feedback={"domain": "bounces.relay.test"})
def test_a_return_path_is_used_once_it_is_published_and_takes_bounces(relay, admin):
    shop = admin.customer("shop")
    assert admin.request("PUT", "/v1/domains/shop.test", {"return_path": "b.other.test"}).status == 422
    record = admin.put("/v1/domains/shop.test", return_path="rp.shop.test")["records"][1]
    assert (record["name"], record["type"], record["value"]) == (
        "rp.shop.test",
        "CNAME",
        "bounces.relay.test",
    )
    shop.submit()
    relay.settle()
    relay.names.add("rp.shop.test", "CNAME", "bounces.relay.test.")
    relay.advance("10s")
    shop.submit()
    relay.settle()
    assert [mail.sender.partition("@")[2] for mail in relay.mail] == ["bounces.relay.test", "rp.shop.test"]
    admin.put("/v1/domains/shop.test", return_path="")
    relay.reload(listeners=[{"trusted_networks": []}])
    relay.send(relay.mail[1].sender, sender="", subject="Undeliverable")
    relay.wait_for_mail("app@shop.test", subject="Undeliverable")


def test_the_operators_key_signs_everything_as_well(relay, admin, tmp_path):
    relay.reload(dkim=[key_file(admin, tmp_path / "key", "ours.test", sign_all=True)])
    shop = admin.customer("shop")
    ours, shops = admin.keys
    for sender in ("app@shop.test", "app@other.test", "app@ours.test"):
        relay.send(sender=sender)
        relay.settle()
    (tmp_path / "key").unlink()
    time.sleep(2 * LOOK_EVERY)
    shop.submit()
    relay.settle()
    assert [admin.signers(mail) for mail in relay.mail] == [[shops, ours], [ours], [ours], [shops]]


def test_an_unusable_key_in_the_file_stops_only_its_own_domain(relay, admin, tmp_path):
    setting = key_file(admin, path := tmp_path / "key", "ours.test")
    pem = path.read_bytes()
    path.write_text("damaged")
    relay.reload(dkim=[setting])
    relay.restart()
    waiting = relay.send(sender="app@news.ours.test")
    relay.send("other@example.net")
    relay.settle()
    assert relay.sink.delivered == ["other@example.net"]
    assert admin.waiting(waiting)[0] == "key" and str(path) in admin.get("/v1/status")["key_faults"][0]
    path.write_bytes(pem)
    assert admin.signers(relay.wait_for_mail("ana@example.net")) == list(admin.keys)


@pytest.mark.parametrize("store", [{"key": OTHER_KEY}, {"key": None}, {"key": None, "key_file": "missing"}])
def test_a_wrong_store_key_holds_only_the_mail_that_needs_it(start_relay, store):
    admin = Operator(relay := start_relay())
    shop = admin.customer("shop")
    relay.restart(store={"key": KEY})  # This encrypts the key that is already there.
    relay.restart(store=store)
    waiting = shop.submit()
    relay.send("other@example.net")
    relay.settle()
    assert relay.sink.delivered == ["other@example.net"] and admin.waiting(waiting)[0] == "key"
    assert all("store.key" in fault for fault in admin.get("/v1/status")["key_faults"] or [""])
    relay.restart(store={"key": KEY, "key_file": None})
    assert admin.signers(relay.wait_for_mail("ana@example.net")) == list(admin.keys)


def test_the_store_key_can_be_changed(start_relay, engine, tmp_path):
    (path := tmp_path / "store.key").write_text(KEY)
    store = engine.get("store", {}) | {"key_file": str(path)}
    admin = Operator(relay := start_relay(store=store, http={"token": "admin"}))
    shop = admin.customer("shop")
    assert admin.request("POST", "/v1/store/rekey", {"old_key": KEY}).status == 409
    path.write_text(OTHER_KEY)
    assert admin.request("POST", "/v1/store/rekey", {"old_key": "wrong"}).status == 409
    shop.submit()
    assert admin.post("/v1/store/rekey", old_key=KEY) == {"changed": 1, "unreadable": 0}
    relay.wait_for_mail()
    relay.restart()
    shop.submit()
    relay.settle()
    assert [admin.signers(mail) for mail in relay.mail] == [list(admin.keys)] * 2
    assert KEY not in str(admin.get("/v1/audit")) + relay.log_text()


def test_a_domain_whose_store_key_is_lost_gets_a_new_key(start_relay):
    admin = Operator(relay := start_relay(store={"key": KEY}))
    shop = admin.customer("shop")
    relay.restart(store={"key": OTHER_KEY})
    shop.submit()
    _, new = dkim_names(admin.post("/v1/domains/shop.test/rotate"))
    admin.publish("shop.test")
    assert admin.signers(relay.wait_for_mail()) == [new]
    assert admin.get("/v1/status")["key_faults"] == []


@pytest.mark.relay(copy_to="archive@example.org")
def test_the_archives_copy_is_not_sent_unsigned_either(relay, admin):
    shop = admin.user("shop")
    admin.put("/v1/domains/shop.test", user="shop")
    shop.submit()
    relay.settle()
    assert not relay.mail
    admin.publish("shop.test")
    relay.advance("2m")
    assert [admin.signers(mail) for mail in relay.mail] == [list(admin.keys)] * 2


def test_a_key_file_that_breaks_holds_its_mail_until_it_is_mended(relay, admin, tmp_path):
    relay.reload(dkim=[key_file(admin, path := tmp_path / "key", "ours.test")])
    pem = path.read_bytes()
    path.unlink()
    time.sleep(2 * LOOK_EVERY)
    first = relay.send(sender="app@ours.test")
    relay.until(lambda: admin.waiting(first)[0] == "key")
    path.write_bytes(pem)
    relay.until(lambda: not admin.waiting(first)[0])
    relay.advance("2m")
    assert [admin.signers(mail) for mail in relay.mail] == [list(admin.keys)]
