from email.message import EmailMessage
from email.policy import SMTP

import pytest

from relay.sink.mail import Mail


def test_the_parts_of_a_message_are_decoded():
    message, inner = EmailMessage(), EmailMessage()
    message["Subject"] = "Grüße"
    message.set_content("Grüße\nSee (https://a.test/x_(y)), or https://a.test/reset?a=1&b=2.\n", cte="base64")
    html = '<a href="https://a.test/reset?a=1&amp;b=2">Reset</a> <a name="top"></a>\n'
    message.add_alternative(html, subtype="html")
    message.get_body(("html",)).add_related(b"\x89PNG", "image", "png", cid="<logo>")
    message.add_attachment(b"%PDF\r\n", "application", "pdf", filename="Rechnung ä.pdf")
    inner["Subject"] = "Forwarded"
    message.add_attachment(inner)
    mail = Mail("app@app.test", ["you@one.test"], message.as_bytes(policy=SMTP))
    assert mail.subject == "Grüße" and mail.text.startswith("Grüße\nSee") and mail.html == html
    assert mail.links == ["https://a.test/reset?a=1&b=2", "https://a.test/x_(y)"]
    assert mail.attachments == [
        ("", "image/png", b"\x89PNG"),
        ("Rechnung ä.pdf", "application/pdf", b"%PDF\r\n"),
        ("", "message/rfc822", b"Subject: Forwarded\r\n\r\n"),
    ]


def test_a_bare_message():
    mail = Mail("", ["you@one.test"], "Subject: Grüße\r\n\r\nHello\r\n".encode())
    assert (mail.subject, mail.text, mail.html, mail.links, mail.attachments) == (
        "Grüße",
        "Hello\n",
        "",
        [],
        [],
    )
    assert Mail("", [], b"").subject == ""


@pytest.mark.parametrize(
    ("html", "link"),
    [
        (
            '<a href="/r?a=1&timestamp=2&region=eu&copy=3&not_this">',
            "/r?a=1&timestamp=2&region=eu&copy=3¬_this",
        ),
        ("<a href=/r?a&amp;reg=1&amp=2&notit;&#38;&#x26;&copy;&lt>", "/r?a&reg=1&amp=2&notit;&&©<"),
        ('<A HREF=" /r?a=\n1\t" href="/second">', "/r?a=1"),
        ('<base href="https://a.test/x/"><base href="/late"><a href="r">', "https://a.test/x/r"),
        ('<![if !mso]><![odd]><a href="/r"><![endif]><!--[if mso]><a href="/word"><![endif]-->', "/r"),
        ('<textarea><a href="/text"></textarea><area href="/r">', "/r"),
    ],
)
def test_links_are_read_as_a_browser_reads_them(html, link):
    assert Mail("", [], f"Content-Type: text/html; charset=unheard-of\r\n\r\n{html}".encode()).links == [link]
