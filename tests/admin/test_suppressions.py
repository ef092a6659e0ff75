import pytest

from relay.core.suppression.rules import Listing, Suppressed, applying_to
from tests.admin.api import MESSAGE, api_of

ANA = "ana@example.net"


def upload(api, data, content_type="text/csv", query=""):
    return api.request("POST", f"/v1/suppressions/import{query}", data, {"Content-Type": content_type})


def listed(api, *fields):
    return [tuple(one[name] for name in fields) for one in api.get("/v1/suppressions")["suppressions"]]


def status_of(api, to, mail_class="default"):
    return api.request("POST", "/v1/messages", MESSAGE | {"to": [to], "class": mail_class}).status


def test_the_longer_entry_stays_with_its_note(start_relay, engine):
    api = api_of(start_relay(**engine))
    api.post("/v1/suppressions", entries=[{"address": ANA, "detail": "Erased"}])
    shorter = {"address": ANA, "expires": "1d", "detail": "Away"}
    assert api.post("/v1/suppressions", entries=[shorter])["listed_for_longer"] == 1
    rows = f"{ANA},,\nbo@example.net,,Left\nbo@example.net,2999-01-01,Away\ncy@example.net,2999-01-01,Ill\n"
    upload(api, f"address,expires,note\n{rows}cy@example.net,,\n".encode())
    assert listed(api, "expires", "detail") == [(None, "Erased"), (None, "Left"), (None, "Ill")]


@pytest.mark.parametrize(
    "entry",
    [
        {"address": ANA, "expires": "2001-01-01T00:00:00Z"},
        {"address": ANA, "expires": "0s"},
        *({"address": pattern} for pattern in ("*", "ana@*", "a*@example.net", "*@*.example.net")),
    ],
)
def test_an_entry_that_would_stop_nothing_is_refused(api, entry):
    assert api.request("POST", "/v1/suppressions", {"entries": [entry]}).status == 422
    assert not listed(api, "address")


def test_an_unsubscribe_spares_urgent_and_transactional_mail(api):
    api.post("/v1/suppressions", entries=[{"address": ANA, "reason": "unsubscribe"}])
    assert [status_of(api, ANA, name) for name in ("urgent", "transactional", "bulk")] == [202, 202, 422]


def test_a_whole_domain_is_listed(relay, api):
    failed = api.submit("unknown@example.net")
    relay.settle()
    api.request("DELETE", "/v1/suppressions/unknown@example.net")
    api.post("/v1/suppressions", entries=[{"address": "*@Example.NET"}, {"address": ANA}])
    assert "whole domain" in str(api.post("/v1/queue/resend", queue_id=[failed])["skipped"])
    assert api.request("DELETE", f"/v1/suppressions/{ANA}").json["still_listed_as"] == "*@example.net"
    relay.restart()
    relay.settle()
    api = api_of(relay)
    assert [status_of(api, to) for to in ("Ana@EXAMPLE.net", "ana@sub.example.net")] == [422, 202]
    assert api.request("DELETE", "/v1/suppressions/*@example.net").status == 200
    assert status_of(api, ANA) == 202


def test_waiting_mail_obeys_its_domains_entry(relay, api):
    api.post("/v1/destinations/pause", destination="*")
    api.submit(f"{ANA} bo@example.org")
    api.post("/v1/suppressions", entries=[{"address": "*@example.net"}])
    api.post("/v1/destinations/resume", destination="*")
    relay.settle()
    assert [(event.recipient, event.reason) for event in relay.events("failed")] == [(ANA, "suppressed")]


def test_the_entries_that_apply_to_an_address():
    entries = [Suppressed(name, Listing.MANUAL) for name in (ANA, "*@example.net", "bo@example.net", "*@net")]
    assert applying_to(entries, "Ana@Example.net") == entries[:2]


def test_a_bounce_from_a_mailbox_named_star_does_not_list_its_domain(api):
    api.post("/v1/feedback", type="bounced", recipient="*@example.net", status="5.1.1")
    assert status_of(api, ANA) == 202


def test_an_upload_can_be_given_a_reason(api):
    upload(api, f"email,reason\n{ANA},\nbo@example.net,BOUNCE\n".encode(), query="?reason=complaint")
    assert listed(api, "reason") == [("complaint",), ("bad_mailbox",)]


def test_an_upload_is_utf8_unless_it_says_otherwise(api):
    data = "jörg@example.net\n".encode("cp1252")
    assert upload(api, data).status == upload(api, data, "text/csv; charset=zlib").status == 422
    assert not listed(api, "address")
    upload(api, data, "text/csv; charset=windows-1252")
    assert listed(api, "address") == [("jörg@example.net",)]
