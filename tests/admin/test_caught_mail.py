import base64

import pytest

from tests.admin.api import api_of
from tests.postgres import engine, postgres  # noqa: F401


@pytest.fixture
def relay_settings(engine):  # noqa: F811
    return engine | {"delivery": {"only_to": ["*@example.com"]}}


def test_caught_mail_is_searched_and_listed_without_bodies(relay):
    api = api_of(relay)
    for to, subject in {
        "ana@example.net": "Überweisung [100%]",
        "joana@example.net": "Привет, ана",
        "jo@bücher.example": "U\u0308ber a*b?",
    }.items():
        api.submit(to, subject=subject)
        relay.settle()
    for search, expected in [
        ({"to": "ANA@example.net"}, "1"),
        ({"to": "ana@"}, "1"),
        ({"to": "ana"}, "12"),
        ({"to": "@example.net"}, "12"),
        ({"to": "jo*@example.net"}, "2"),
        ({"to": "Bücher"}, "3"),
        ({"subject": "überweisung [100%]"}, "1"),
        ({"subject": "über"}, "13"),
        ({"subject": "ÜBER A*B?"}, "3"),
        ({"subject": "üb*"}, ""),
        ({"subject": "ПРИВЕТ", "to": "example"}, "2"),
        ({"search": "Jo <jo@bücher.example>"}, "3"),
        ({"search": "app@"}, "123"),
        ({"search": "weisung"}, "1"),
    ]:
        found = api.get("/v1/captured", bodies="false", **search)["messages"]
        assert "".join(mail["id"] for mail in found) == expected, search
    [whole], [brief] = (api.get("/v1/captured", limit=1, bodies=one)["messages"] for one in ("true", "false"))
    assert list(brief) == ["id", "time", "queue_id", "from", "to", "subject", "size"]
    assert brief.items() < whole.items() and len(base64.b64decode(whole["raw"])) == brief["size"]
    assert (whole["html"], whole["links"], whole["attachments"]) == ("", [], [])


def test_a_caught_message_and_its_attachments_are_served(relay):
    api = api_of(relay)
    page = {"filename": 'Seite "ä".html', "content_type": "text/html", "content": "PGI+"}
    api.submit(
        cc="Bo <bo@example.net>", bcc="cy@example.net", reply_to="help@example.com", attachments=[page]
    )
    relay.settle()
    mail = api.get("/v1/captured/1")
    assert "raw" not in mail and mail["addresses"] == {
        "from": "app@example.com",
        "to": "ana@example.net",
        "cc": "Bo <bo@example.net>",
        "bcc": "cy@example.net",
        "reply_to": "help@example.com",
    }
    file = api.request("GET", "/v1/captured/1/attachments/0")
    assert (file.body, file.headers["Content-Type"]) == (b"<b>", "text/html")
    assert file.headers["Content-Disposition"] == "attachment; filename*=UTF-8''Seite%20%22%C3%A4%22.html"
    assert b"Subject: Hello\r\n" in api.request("GET", "/v1/captured/1/raw").body
    for path, status in {
        "1/attachments/1": 404,
        "1/attachments/-1": 422,
        "2": 404,
        "0": 404,
        "x": 422,
    }.items():
        assert api.request("GET", f"/v1/captured/{path}").status == status
    assert api.using(None).request("GET", "/v1/captured/1/attachments/0").status == 401
