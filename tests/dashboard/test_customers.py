"""Users, domains and the audit log, on either engine."""

import pytest
from selenium.webdriver import Keys

from tests.dashboard.test_safety import MARKUP
from tests.users.conftest import quick_keys  # noqa: F401
from tests.users.parts import KEY, OTHER_KEY, Customer, Operator


@pytest.fixture
def relay_settings(engine):
    return {"store": engine.get("store", {}) | {"key": KEY}, "any_login": False}


@pytest.fixture
def admin(relay):
    return Operator(relay)


def test_a_customer_goes_from_nothing_to_a_signed_message(relay, page, admin):
    page.go("users")
    page.sees("There are no users")
    page.click("Add a user…")
    page.fill(name="shop", rate="10", complaints="0.7\n")
    page.sees("Rates:", "dialog [role=alert]")
    page.fill(rate="/h\n")
    page.click("Add a token…")
    page.fill(label=MARKUP)
    page.double_click("Add")
    token = page.find("dialog code").text
    page.click("Close")
    page.sees(MARKUP, "table")
    user = admin.get("/v1/users/shop")
    assert (len(user["tokens"]), user["suspend_at"]["complaints"]) == (1, 0.007)
    assert token not in page.text() and not page.all("main img, main b")

    page.click("Register a domain…")
    page.fill(domain="Shop.Test\n")
    page.sees("DMARC Not found Advised. Any policy of the domain or of a parent will do. There is no such")
    Customer(relay.url, token, "app@shop.test").submit()
    page.go("")
    page.sees("The domain shop.test is not verified: its DKIM record is not published. 1")
    page.click("shop.test")
    page.sees("Waiting now: 1 recipient")
    page.sees("Checked")
    name, value = (one.text for one in page.all(".copyable code")[:2])
    admin.keys[name] = value
    admin.set_text(name, value)
    page.click("Verify now")
    page.sees("DKIM Found")
    assert admin.signers(relay.wait_for_mail()) == [name]
    page.click("shop")
    page.sees("1 of 10/h")

    page.click("End…")
    page.sees("This is its only token", "dialog")
    page.click("End the token")
    page.sees("It has no token")
    page.go("audit?search=tokens")
    page.until(lambda: len(page.rows()) == 2)
    assert "admin by dashboard from 127.0.0.1 users.tokens.remove name: shop" in page.rows()[0]


def test_forms_neither_replace_what_exists_nor_lose_a_setting(page, admin):
    settings = {"classes": ["bulk", "default"], "class": "bulk", "sender_domains": ["*.shop.test"]}
    admin.customer("shop", rate=["5/s", "10/d"], suspend_at={"bounces": 0.07}, **settings)
    before = admin.get("/v1/users/shop")
    page.go("users")
    page.click("Add a user…")
    page.fill(name="shop\n")
    page.sees("there is already a user shop", "dialog")
    page.go("users/shop")
    page.click("Register a domain…")
    page.fill(domain="shop.test\n")
    page.sees("already registered", "dialog")
    page.click("Close")
    page.click("Change…")
    page.click("Save")
    page.sees("Saved shop", "#toast")
    assert admin.get("/v1/users/shop") == before


def test_suspending_resuming_and_removing_say_what_becomes_of_the_mail(relay, page, admin):
    admin.customer("shop").submit("full@example.net")
    relay.settle()
    page.go("users/shop")
    page.click("Suspend…")
    page.sees("now 1 recipient, stays", "dialog")
    page.fill(reason=f"{MARKUP}\n")
    page.sees(MARKUP, "main [role=alert]")
    page.sees("Its user is suspended or removed 1")  # Its earlier refusal no longer says why it waits.
    page.click("Resume…")
    page.sees("may go too: 1 recipient", "dialog")
    page.click("Resume")
    page.sees("Mailbox full")
    page.click("Remove…")
    page.sees("1 recipient, cancelled without a bounce Tokens 1, ended at once", "dialog")
    page.click("Remove the user")
    page.sees("There are no users")
    page.go("users/shop")
    page.sees("There is no user 'shop'", "[role=alert]")


@pytest.mark.relay(users={"a/b?c": {"token": "a token in the file"}})
def test_a_user_in_the_file_is_read_only_but_may_have_a_webhook(relay, page, admin, elsewhere):
    page.go("users")
    page.click("a/b?c")
    page.sees("read-only here")
    assert not {"Change…", "Remove…", "Add a token…"} & {one.text for one in page.all("main button")}
    page.click("Add a webhook…")
    page.click("Only some events")
    page.find("[value=bounced]").click()
    page.find("[value=failed]").click()
    page.fill(url=f"{elsewhere.url}/hook\n")
    assert page.find("dialog code").text.startswith("whsec_")
    page.click("Close")
    page.sees("Events failed, bounced")
    page.click("Remove the webhook…")
    page.click("Remove the webhook")
    page.sees("It has no webhook")
    page.click("Log out")
    page.fill(token="a token in the file\n")
    page.sees("a user's token is for the API and SMTP only")


def test_users_are_searched_and_paged(page, admin):
    for number in range(52):
        admin.put(f"/v1/users/user{number:02}")
    page.go("users")
    page.sees("52 users")
    page.click("Next page →")
    page.until(lambda: len(page.rows()) == 2)
    page.fill(search="R07\n")
    page.until(lambda: page.rows() == ["user07 Active 0"])
    page.click("Suspended")
    page.sees("No user matches")


@pytest.mark.relay(feedback={"domain": "bounces.relay.test"})
def test_a_domain_is_rotated_given_a_return_path_and_removed(page, admin):
    admin.customer("shop")
    page.go("domains/shop.test")
    page.click("Rotate the key…")
    page.sees("so no mail waits", "dialog")
    page.click("Rotate")
    page.sees("DKIM, new Not found")
    admin.publish("shop.test")
    page.click("Set the return path…")
    page.fill(return_path="b.shop\n")
    page.sees("Return-path host: for SPF to align", "dialog")
    page.fill(return_path=".test\n")
    page.sees("b.shop.test not in use")
    page.sees("DKIM, replaced Found Keep it until")
    page.click("Remove…")
    page.click("Remove the domain")
    page.sees("No domain is registered")


@pytest.mark.relay(http={"token": "one that does not change with store.key"})
def test_mail_that_waits_for_the_old_store_key_goes_once_that_is_given(relay, page, admin):
    shop = admin.customer("shop")
    relay.restart(store={"key": OTHER_KEY})
    shop.submit()
    page.go("domains/shop.test")
    page.sees("its key cannot be used")
    page.go("")
    page.click("Give the old key…")
    page.fill(old_key=f"{KEY}\n")
    assert admin.signers(relay.wait_for_mail())


@pytest.mark.parametrize("host", ["127.0.0.1", "rebound.test"])  # Only the first has the clipboard's API.
def test_a_token_is_made_and_copied_by_keyboard_alone(relay, browser, host):
    browser.log_in(f"{relay.url.replace('127.0.0.1', host)}/#/users", relay.token)
    browser.tab_to("Add a user…")
    browser.press(Keys.ENTER)
    browser.find("dialog")
    browser.press("shop\n")
    browser.tab_to("Add a token…")
    browser.press(Keys.ENTER, Keys.ENTER)
    token = browser.find("dialog code").text
    browser.press(Keys.ENTER)
    browser.sees("Copied", "dialog")
    browser.press(Keys.ESCAPE)
    browser.go("users")
    browser.fill(search=f"{Keys.CONTROL}v")
    assert browser.find("[name=search]").get_property("value") == token


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
def test_a_change_on_one_relays_dashboard_holds_on_another(start_relay, page, admin):
    shop, other = admin.free_user("shop"), start_relay()
    page.go("users/shop")
    page.click("Suspend…")
    page.click("Suspend")
    page.until(lambda: Customer(other.url, shop.token, shop.sender).status_of() == 403)
    page.log_in(f"{other.url}/#/audit", other.token)
    page.sees("users.suspend name: shop Done")


def test_a_destination_names_the_senders_that_its_mail_waits_for(relay, page, admin):
    shop, new = admin.customer("shop"), admin.user("new")
    admin.put("/v1/domains/new.test", user="new")
    new.submit(**{"from": "app@new.test"})
    shop.submit("full@example.net")
    relay.settle()
    page.go("destinations")
    page.sees("OK The domain new.test is not verified", ".destinations")
    admin.post("/v1/users/shop/suspend")
    page.go("destinations")
    page.sees("The user shop is suspended. Waiting here for shop: 1.", ".destinations")
    assert [badge.text for badge in page.all("main .badge")] == ["Senders held"]
