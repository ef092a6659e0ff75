import smtplib

import pytest

from tests.intake.client import STRANGERS


def refusal(relay, to):
    with pytest.raises(smtplib.SMTPResponseException) as caught:
        relay.send(to)
    return f"{caught.value.smtp_code} {caught.value.smtp_error}"


@pytest.mark.relay(mx=True, routes=[{"recipient_domains": ["inside.test"]}])
def test_what_dns_rules_out_is_refused_at_rcpt(relay):
    relay.names.add("closed.test", "MX", "0 .")
    relay.names.broken.add("broken.test")
    assert refusal(relay, "a@closed.test").startswith("556 5.1.10")
    assert refusal(relay, "a@missing.test").startswith("550 5.1.2")
    relay.send(["a@broken.test", "a@inside.test"])
    assert [event.recipient for event in relay.events("refused")] == ["a@closed.test", "a@missing.test"]


@pytest.mark.relay(mx=True, timeout=5)
def test_silent_dns_costs_a_transaction_one_second_in_all(relay):
    domains = [f"d{n}.test" for n in range(20)]
    relay.names.silent.update(domains)
    relay.send([f"a@{domain}" for domain in domains])
    assert len(relay.rows()) == 20


@pytest.mark.relay(mx=True, listeners=[{"on_bad_recipient": "accept"}])
@pytest.mark.parametrize(
    "bad", ["a@missing.test", "a, b@example.com", "a@@example.com", 'a"@example.com', "a>b@x"]
)
def test_a_bad_recipient_may_be_accepted_and_then_reported(relay, bad):
    relay.send([bad, "good@example.com"])
    relay.settle()
    assert sorted(relay.sink.delivered) == ["app@example.com", "good@example.com"]
    assert [event.reason for event in relay.events("failed")] == ["undeliverable"]


@pytest.mark.relay(listeners=[STRANGERS | {"on_bad_recipient": "accept"}])
@pytest.mark.parametrize("to", ["a@example.net", "a b@example.net", 'a"@example.net'])
def test_but_never_from_a_stranger(relay, to):
    assert refusal(relay, to).startswith("5")


@pytest.mark.relay(
    postmaster="root@example.com",
    aliases={"root@*": ["ops@example.com", "team@example.com"], "team@example.com": ["bo@example.com"]},
)
def test_aliases_apply_to_bare_names_the_postmaster_and_reports(relay):
    relay.send(["root", "ops@example.com", "postmaster"])
    relay.send("unknown@example.net", sender="root@cron.test")
    relay.settle()
    assert [mail.recipients for mail in relay.mail] == [["ops@example.com", "bo@example.com"]] * 2


@pytest.mark.relay(
    rules=[
        {"subject": "*zurück*", "class": "urgent"},
        {"sender": "alerts@*", "networks": ["10.0.0.0/8"], "class": "urgent"},
        {"sender": "alerts@*", "class": "notification"},
        {"headers": {"Precedence": "bulk"}, "class": "bulk"},
    ]
)
def test_the_first_rule_that_matches_sets_the_class(relay):
    relay.send(subject="Passwort ZURÜCKsetzen", sender="alerts@example.com")
    relay.send(sender="alerts@example.com", headers={"Precedence": "bulk"})
    relay.send(headers={"precedence": "Bulk"})
    relay.send(subject="zurück", headers={"X-Relay-Class": "transactional"})
    relay.send()
    classes = [event.mail_class for event in relay.events("accepted")]
    assert classes == ["urgent", "notification", "bulk", "transactional", "default"]


@pytest.mark.relay(delivery={"only_to": ["qa@example.com"]}, aliases={"qa2@example.com": ["a@example.net"]})
def test_only_to_holds_for_aliases_and_reports_too(relay):
    relay.sink.on("rcpt", "550 5.1.1 No such user")
    relay.send(["qa@example.com", "qa2@example.com", "ceo@example.com"])
    relay.settle()
    assert [offer.recipient for offer in relay.sink.offers] == ["qa@example.com"]
    assert len([event for event in relay.events("delivered") if "Captured" in event.reply]) == 3
    relay.reload(delivery={"others": "refuse"})
    assert "only_to" in refusal(relay, "ceo@example.com")


def test_only_to_holds_for_mail_that_was_queued_before_it(relay):
    relay.send("greylist@example.net")
    relay.settle()
    relay.reload(delivery={"only_to": ["*@example.com"], "others": "refuse"})
    relay.advance("10m")
    assert relay.sink.delivered == ["app@example.com"]


def test_an_idempotency_key_gives_the_first_id(relay):
    key = {"X-Relay-Idempotency-Key": "k"}
    first = relay.send(["a@example.net", "b@example.net"], headers=key)
    afresh = {"Date": "Sat, 02 Jan 2027 10:00:00 +0000", "Message-ID": "<again@example.com>"}
    assert relay.send(["B@example.net", "a@example.net"], headers=key | afresh) == first
    with pytest.raises(smtplib.SMTPResponseException, match=f"554.*{first}"):
        relay.send(["a@example.net", "b@example.net"], headers=key, text="x\n" * 400_000)
    assert relay.send(["a@example.net"], headers=key) != first
    assert relay.send(["a@example.net", "b@example.net"], headers=key, sender="x@example.com") != first
    assert not list(relay.app.queue.store.files.folder.iterdir())


def report(recipient):
    return (
        "Content-Type: multipart/report; report-type=delivery-status; boundary=b\r\n\r\n"
        "--b\r\n\r\nSorry\r\n--b\r\nContent-Type: message/delivery-status\r\n\r\n"
        "Reporting-MTA: dns; mx.test\r\n\r\n"
        f"Final-Recipient: rfc822; {recipient}\r\nAction: failed\r\nStatus: 5.1.1\r\n"
        "Diagnostic-Code: smtp; 550 5.1.1 No such user\r\n\r\n--b--\r\n"
    ).encode()


@pytest.mark.relay(feedback={"domain": "bounces.example.com"}, listeners=[{}, STRANGERS])
@pytest.mark.parametrize(("named", "listed"), [("ana@example.net", True), ("forward@example.org", False)])
def test_a_later_bounce_comes_back_through_the_return_path(relay, named, listed):
    name = relay.send()
    path = relay.wait_for_mail().sender
    relay.restart()
    with relay.smtp(1) as stranger:
        refused = stranger.sendmail("", [path.upper(), "other@example.net"], report(named))
    assert list(refused) == ["other@example.net"]
    event = relay.wait_for_event("bounced")
    assert (event.queue_id, event.recipient, event.cause) == (name, "ana@example.net", "bad_mailbox")
    assert relay.wait_for_mail("app@example.com").sender == ""
    assert relay.rows(name)[0].state == "delivered"
    assert [event.recipient for event in relay.events("suppressed")] == ["ana@example.net"] * listed


@pytest.mark.relay(feedback={"domain": "bounces.example.com"}, listeners=[{}, STRANGERS])
def test_a_recipient_cannot_bounce_the_copy_that_went_to_another_domain(relay):
    relay.send(["ana@example.net", "eve@example.org"])
    path = relay.wait_for_mail("eve@example.org").sender
    with relay.smtp(1) as stranger:
        stranger.sendmail("", [path], report("ana@example.net"))
    relay.settle()
    assert "ana@example.net" not in [event.recipient for event in relay.events() if event.type == "bounced"]
    assert relay.events("suppressed") == []


def test_a_list_that_is_filled_again_is_taken_in_the_same_transaction(relay, tmp_path):
    (tmp_path / "aliases").write_text("team: :include:team\n")
    (tmp_path / "team").write_text("")
    relay.reload(aliases_file=str(tmp_path / "aliases"))
    with relay.smtp() as client:
        client.mail("app@example.com")
        assert client.rcpt("team@localhost")[0] == 450
        (tmp_path / "team").write_text("ana@example.net\n")
        assert client.rcpt("team@localhost")[0] == 250
        client.data(b"Subject: x\r\n\r\nHello\r\n")
    assert relay.wait_for_mail().recipients == ["ana@example.net"]
