"""The set-ups of docs/setups.md, and the other settings in the manual."""

import http.client
import io
import itertools
import json
import smtplib
import tomllib

import pytest

from relay.cli.sendmail import command as sendmail
from relay.config import defaults
from relay.config.load import build_settings
from relay.config.sendmail import Sendmail
from relay.config.tables import read_table
from tests.config.loading import ROOT, loaded
from tests.setups.playing import SECRET, examples

SES, POSTMARK, MICROSOFT = "email-smtp.eu-west-1.amazonaws.com", "smtp.postmarkapp.com", "smtp.office365.com"


def test_an_application_behind_ses_with_a_fallback(play):
    relay = play(examples("setups.md", "An application behind SES")[0])
    ses, postmark = relay.sinks[SES], relay.sinks[POSTMARK]
    relay.send("ana@example.net", subject="Reset your password")
    mail = relay.wait_for_mail("ana@example.net")
    assert ses.mail == [mail] and mail.tls and mail.parsed["X-SES-CONFIGURATION-SET"] == "app"
    assert relay.log("accepted")[0]["mail_class"] == "urgent"

    ses.on("end", "454 Throttling failure: Daily message quota exceeded")
    for name in ("bo", "cy"):
        relay.send(f"{name}@example.net")
    relay.advance("2m")
    assert sorted(postmark.delivered) == ["bo@example.net", "cy@example.net"]
    assert all(mail.login == "ACCESS-KEY" and b"X-SES" not in mail.raw for mail in postmark.mail)

    ses.on("end")
    relay.advance("1h")
    for name in ("di", "ed"):
        relay.send(f"{name}@example.net")
        relay.advance("10s")
    assert ses.delivered == ["ana@example.net", "di@example.net", "ed@example.net"]
    assert not relay.events("failed") and not relay.events("suppressed")


def test_forty_servers_cron_mail_through_microsoft_365(play, tokens, tmp_path, monkeypatch):
    central, on_each_server = examples("setups.md", "Forty servers")
    relay = play(central)
    microsoft = relay.sinks[MICROSOFT]
    microsoft.on(
        "end",
        lambda mail: (
            None
            if mail.sender == mail.parsed["From"].addresses[0].addr_spec == mail.login
            else "554 5.2.252 SendAsDenied"
        ),
    )

    monkeypatch.setenv("RELAY_SENDMAIL_CONFIG", str(file := tmp_path / "sendmail.toml"))
    monkeypatch.setenv("RELAY_SENDMAIL_URL", f"smtp://{relay.addresses[0]}")

    def cron(server, recipient="root"):
        file.write_text(on_each_server.replace("web1", server).replace("/var/spool/relay", "spool"))
        text = f"From: root (Cron Daemon)\nTo: {recipient}\nSubject: Cron <root@{server}> backup\n\nDone\n"
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert sendmail.main(["-FCronDaemon", "-i", "-B8BITMIME", "-oem", recipient], None) == 0

    for number in range(40):
        cron(f"web{number}")
    assert len(relay.events("accepted")) == 40
    relay.advance("2m")
    assert microsoft.delivered == ["ops@example.com"] * 40 and microsoft.peak <= 3
    times = [mail.time for mail in microsoft.mail]
    assert all(later - earlier >= 59.9 for earlier, later in zip(times, times[30:], strict=False))
    assert {mail.parsed["Reply-To"].addresses[0].domain for mail in microsoft.mail} == {
        f"web{number}.servers.example.com" for number in range(40)
    }
    (form,) = tokens[1]
    assert (form["grant_type"], form["client_secret"]) == ("client_credentials", SECRET)

    cron("web1", "unknown@example.net")  # The report is for an account on the server, so ops gets it.
    relay.advance("2h")
    assert b"unknown@example.net" in microsoft.mail[-1].raw and microsoft.delivered[40:] == [
        "ops@example.com"
    ]

    full = "554 5.2.2 mailbox full; STOREDRV.Submission.Exception:QuotaExceededException"
    microsoft.on("end", *itertools.repeat(full, 8), None)
    cron("web1", "late@example.com")
    relay.advance("12h")
    assert microsoft.delivered[41:] == ["late@example.com"]


def test_a_provider_with_one_domain_by_mx_and_an_archive(play):
    relay = play(examples("setups.md", "A provider, with one domain")[0])
    direct = relay.add_mx("example.com", "mx.example.com")
    relay.add_mx("archive.example.com", "mx.example.com")
    relay.send(["bo@example.com", "ana@example.net"], headers={"X-Internal-Host": "db7"})
    relay.settle()
    (outside,) = relay.sinks["smtp.provider.example"].mail
    assert sorted(direct.delivered) == ["all@archive.example.com", "bo@example.com"]
    assert all(b"db7" in mail.raw for mail in direct.mail) and b"db7" not in outside.raw
    assert outside.recipients == ["ana@example.net"]


def test_staging(play):
    relay = play(examples("setups.md", "Staging")[0])
    relay.send(["dev@example.com", "ana@example.net", "tester@example.net"], text="https://example.com/r/1")
    relay.send("unknown@example.com", sender="customer@example.net")
    relay.advance("2h")
    assert sorted(to for mail in relay.mail for to in mail.recipients) == [
        "dev@example.com",
        "tester@example.net",
    ]

    api = http.client.HTTPConnection(*relay.app.http_address)
    api.request(
        "GET", "/v1/captured?to=ana@example.net&wait=10s", headers={"Authorization": f"Bearer {SECRET}"}
    )
    assert '"links": ["https://example.com/r/1"]' in json.dumps(json.load(api.getresponse()))
    api.close()

    relay.reload(delivery={"others": "refuse"})
    with pytest.raises(smtplib.SMTPResponseException, match="550"):
        relay.send("ana@example.net")


@pytest.mark.parametrize("page", ["sendmail.md", "production.md", "settings.md"])
def test_the_other_examples_load(page, tmp_path):
    for raw in map(tomllib.loads, examples(page)):
        if "url" in raw:
            assert read_table(Sendmail, raw, tmp_path).url.endpoint.host == "relay.example.com"
        else:
            build_settings({"hostname": "relay.test"} | raw, tmp_path)


def test_the_manuals_table_of_classes_is_true():
    page = (ROOT / "docs/applications.md").read_text("utf-8")
    for name in defaults.CLASSES:
        one = loaded().classes[name]
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert row.endswith(
            f"| {one.lifetime.written()} | {one.delay_notice.written() or 'none'} | {one.priority} |"
        )
