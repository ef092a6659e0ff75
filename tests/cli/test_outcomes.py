"""Commands say what really comes of them."""

import pytest


@pytest.mark.relay(routes=[{"name": "main", "fallback": "spare"}, {"name": "spare", "hosts": ["spare.test"]}])
def test_a_pause_names_its_fallback_and_a_retry_does_not_claim_paused_mail(relay, cli):
    assert "goes by route:spare" in cli("destinations", "pause", "main").stdout
    assert "goes by" not in cli("destinations", "pause", "main", "--no-fallback").stdout
    name = relay.send(headers={"X-Relay-Tag": "sale"})
    relay.settle()
    assert cli("queue", "retry", name).stdout == (
        "Not sent now, because an operator paused its destination, its class or our address: 1.\n"
    )
    assert "By tag: sale 1." in cli("queue", "cancel", "--why", "paused", "--dry-run").stderr


def test_one_reason_is_removed_and_refused_mail_is_found(relay, cli):
    for reason in ("manual", "complaint"):
        cli("suppressions", "add", "ana@example.net", "--reason", reason, "--for", "30 days")
    with relay.smtp() as client:
        client.mail("app@example.com")
        client.rcpt("ana@example.net")
    relay.wait_for_event("refused")
    assert "never queued" in cli("queue", "list", "--recipient", "ana@example.net", "--state", "all").stderr
    removed = cli("suppressions", "remove", "ana@example.net", "--reason", "manual")
    assert "is still listed for complaint" in removed.stdout
    imported = cli("suppressions", "import", "-", input="bo@example.net\nBO@example.net\n")
    assert "Imported 1 address; 1 already listed" in imported.stdout
