"""Fuzz the parsers with atheris: `pip install -e ".[fuzz]"`, then `python scripts/fuzz.py [TARGET...]`.

A target fails if it raises what its callers do not expect, breaks its property, or takes seconds.
"""

import asyncio
import email
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris  # type: ignore[import-untyped]
import click
import dns.message
import dns.name
import dns.rrset
from dns.rdatatype import MX, TLSA, TXT, A

with atheris.instrument_imports(include=["relay"]):
    from relay.core import sts, units
    from relay.core.address import LONGEST_ADDRESS, BadAddress, parse_address
    from relay.core.bounces.dsn import write_dsn
    from relay.core.bounces.feedback import read_report
    from relay.core.keys import LaneKey, lane_suffix
    from relay.core.mime import reencoding
    from relay.core.mime.header_edits import fitted, rewrite_from
    from relay.core.mime.headers import decoded, field_value, from_domain
    from relay.core.mime.incoming import WireReader, content_of
    from relay.core.mime.wire import has_long_line, unstuffed
    from relay.core.model import Message, Recipient, Stage, Verdict
    from relay.core.parameters import mail_argument, rcpt_argument
    from relay.core.refused import Refused
    from relay.core.replies.causes import Classifier
    from relay.core.replies.reply import Reply, clean_text
    from relay.core.suppression.csv_files import Entry, read_suppressions, write_suppressions
    from relay.core.verdict import Circumstances, refusal
    from relay.delivery.dns.answers import BadReply, answer_in
    from relay.delivery.dns.replies import read_reply
    from relay.delivery.protocol import ClientProtocol, cleaned

Target = Callable[[bytes], None]

NOW = 1_800_000_000.0
LETTER = (
    'From: "Zoë" <zoe@app.test>, a@b.test (c)\r\nTo: G: =?utf-8?q?A=C3=B1a?= <ana@one.test>;\r\n'
    "Subject: Grüße =?utf-8?b?w6k=?=\r\nContent-Type: multipart/mixed; boundary=b\r\n\r\n"
    "--b\r\nContent-Type: text/plain; name=é\r\n\r\n.Grüße\r\n"
    "--b\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\né=41=\r\n"
    "--b\r\nContent-Type: message/rfc822\r\n\r\nContent-Transfer-Encoding: base64\r\n\r\nQUJD~\r\n--b--\r\n"
).encode()
REPORT = (
    b"Content-Type: multipart/report; report-type=%s; boundary=b\r\n\r\n--b\r\n\r\nSorry\r\n"
    b"--b\r\nContent-Type: message/%s\r\n\r\n%s\r\n"
    b"--b\r\nContent-Type: message/rfc822\r\n\r\nTo: ana@one.test\r\nMessage-ID: <1@a.test>\r\n\r\n--b--\r\n"
)
_BARE_LINE_END = re.compile(rb"\r(?!\n)|(?<!\r)\n")
_CLASSIFIER = Classifier()
_LOOP = asyncio.new_event_loop()
TARGETS: dict[str, tuple[Target, tuple[bytes, ...]]] = {}


def target(*seeds: bytes) -> Callable[[Target], Target]:
    def register(function: Target) -> Target:
        TARGETS[function.__name__] = function, seeds
        return function

    return register


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _with_long_lines(data: bytes) -> bytes:
    """A mutation would hardly ever make one."""
    return data.replace(b"~", b"x" * 990, 2)


def _splits(data: bytes) -> Iterator[list[bytes]]:
    cut = Random(data).randint(0, len(data))
    yield [data[:cut], data[cut:]]
    yield re.findall(rb"x+|.", data, re.DOTALL)  # Byte by byte, but for the filling of long lines.


def _check_wire_form(lines: bytes) -> None:
    assert not _BARE_LINE_END.search(lines) and b"\r\n.\r\n" not in b"\r\n" + lines
    assert not lines or lines.endswith(b"\r\n")


def _message(sender: str, subject: str = "") -> Message:
    return Message(1, 1, sender, "default", NOW, NOW + 60, 0, subject=subject)


@target(
    b"FROM:<@a.test:app@app.test> SIZE=10 BODY=8BITMIME SMTPUTF8 RET=HDRS ENVID=a+2Bb AUTH=<>",
    b'TO:<"a> b"@one.test> NOTIFY=SUCCESS,DELAY ORCPT=rfc822;ana@one.test',
)
def commands(data: bytes) -> None:
    for read in (mail_argument, rcpt_argument):
        with suppress(Refused):
            address, parameters = read(_text(data))
            assert not re.search(rb"[\x00-\x20]", "".join(parameters.values()).encode())
            addresses(address.encode(errors="surrogateescape"))


@target(b'"a\\"b c"@One.Test', "zoë@bücher.test".encode(), b"a@[IPv6:2001:db8::1]", b"a@[192.0.2.1]", b"root")
def addresses(data: bytes) -> None:
    try:
        address = parse_address(_text(data), "relay.test")
    except BadAddress:
        return
    assert not re.search(rb"[\x00-\x1f\x7f]", address.encode())
    assert (
        len(address) > LONGEST_ADDRESS or parse_address(address) == address
    )  # Completing it may lengthen it.
    LaneKey.parse(address.rpartition("@")[2] + lane_suffix(_message(address), 0))


@target(b"A: b\r\n\r\n..dot\nbare\n.\n..\rcr\r.\r\n~123456789\r\n.\r\nQUIT\r\n")
def data_and_bdat(data: bytes) -> None:
    def read(chunks: list[bytes], stuffed: bool) -> tuple[bytes, bytes | None, bool]:
        reader, wire, left = WireReader(stuffed=stuffed), b"", iter(chunks)
        for chunk in left:
            wire += reader.feed(chunk)
            if reader.rest is not None:
                return wire, reader.rest + b"".join(left), reader.long_lines
        return wire + reader.finish(), None, reader.long_lines

    for stuffed, sent in ((True, data + b"\r\n.\r\n"), (False, data)):
        whole = read([_with_long_lines(sent)], stuffed)
        _check_wire_form(whole[0])
        for chunks in _splits(_with_long_lines(sent)):
            assert read(chunks, stuffed) == whole


@target(b"250-mx.test\r\n250-2.0.0 caf\xe9\r\n250 2.0.0 OK\r\n354\n")
def replies(data: bytes) -> None:
    async def read(chunks: list[bytes]) -> list[tuple[int, bytes]]:
        line = ClientProtocol()
        for chunk in chunks:
            line.data_received(chunk)
        return line.replies[:2]  # With one awaited, it hangs up on a third.

    whole = _LOOP.run_until_complete(read([data]))
    assert all(_LOOP.run_until_complete(read(chunks)) == whole for chunks in _splits(data))
    assert all(200 <= raw[0] < 600 and str(cleaned(raw)).isprintable() for raw in whole)


@target(
    b"451 4.7.1 Greylisted, try again in 5 minutes or at 00:04:30; retry=00:01:00",
    b"550 5.1.1 <ana@one.test>: user unknown; 192.0.2.1 listed at zen.spamhaus.org https://a.test/x",
)
def classifier(data: bytes) -> None:
    reply = Reply.parse(_text(data))
    for stage in (Stage.CONNECT, Stage.RCPT, Stage.END):
        reading = _CLASSIFIER.read(reply, stage=stage, from_route=stage is Stage.END, sender_domain="a.test")
        outcome = refusal(stage, reply, reading, Circumstances(), "mx.test", "")
        assert reading.wait is None or 0 <= reading.wait < float("inf")
        assert outcome.verdict is not Verdict.FAIL or (reply.code >= 500 and stage is not Stage.CONNECT)


@target(LETTER)
def reencoding(data: bytes) -> None:
    data = _with_long_lines(data)
    content = content_of(data)
    from_domain(content.head)
    for eight_bit in (False, True):
        head, pieces = reencoding.repair(content.head, content.body, eight_bit=eight_bit)
        _check_wire_form(b"".join(pieces))
        head = fitted(rewrite_from(head, "relay@app.test"), ascii_only=not eight_bit)
        assert not _BARE_LINE_END.search(head) and b"\r\n\r\n" not in head
    # As one plain part, it must decode to what it was.
    plain = content_of(b"Subject: x\r\n\r\n" + data)
    head, pieces = reencoding.repair(plain.head, plain.body, eight_bit=False)
    body = b"".join(unstuffed(filter(None, pieces)))
    assert body.isascii() and not has_long_line(body)
    read_back = email.message_from_bytes(head + b"\r\n" + body).get_payload(decode=True)
    assert read_back == b"".join(unstuffed(filter(None, [plain.body])))


@target(LETTER)
def dsn_writing(data: bytes) -> None:
    content = content_of(_with_long_lines(data))
    subject = clean_text(decoded(field_value(content.head, b"subject") or b""))
    row = Recipient(1, _message("app@app.test", subject), "ana@one.test", "", NOW, NOW, status="5.1.1")
    row.reply, row.host, row.reason = clean_text(f"550 {_text(data)}"), "mx.test", "rejected"
    for body in (content.body, None):
        report = write_dsn(
            "failed", row.message, [row], head=content.head, body=body,
            hostname="relay.test", postmaster="", report_id="1", now=NOW,
        )  # fmt: skip
        assert report.isascii() and not has_long_line(report) and not _BARE_LINE_END.search(report)
        assert [finding.recipient for finding in read_report(report).findings] == [row.address]


@target(
    REPORT
    % (
        *[b"delivery-status"] * 2,
        b"Reporting-MTA: dns; a\r\n\r\nFinal-Recipient: rfc822; ana@one.test\r\nAction: failed\r\n"
        b"Original-Recipient: utf-8; \\x{E9}@one.test\r\nStatus: 5.1.1\r\nDiagnostic-Code: smtp; 550 No\r\n",
    ),
    REPORT % (*[b"feedback-report"] * 2, b"Feedback-Type: abuse\r\nOriginal-Rcpt-To: <ana@one.test>\r\n"),
)
def dsn_and_arf_reading(data: bytes) -> None:
    for finding in read_report(data).findings:
        assert not finding.recipient or parse_address(finding.recipient)


@target(b"version: STSv1\r\nmode: enforce\r\nmx: *.one.test\r\nmax_age: 86400\r\n", b"v=STSv1; id=2027a;")
def mta_sts(data: bytes) -> None:
    text = data.decode(errors="replace")
    sts.announced_id([text])
    try:
        policy = sts.parse_policy(text, "1", NOW)
    except ValueError:
        return
    assert policy.mode in ("enforce", "testing", "none") and not policy.allows("")


def _dns_reply(kind: str, value: str) -> bytes:
    reply = dns.message.make_response(
        dns.message.make_query("one.test.", kind, id=0), recursion_available=True
    )
    reply.answer.append(dns.rrset.from_text("one.test.", 60, "IN", "CNAME", "two.test."))
    reply.answer.append(dns.rrset.from_text("two.test.", 60, "IN", kind, value))
    reply.authority.append(dns.rrset.from_text("test.", 60, "IN", "SOA", "ns.test. a.test. 1 1 1 1 1"))
    return reply.to_wire()[2:]


@target(*map(_dns_reply, ("MX", "A", "TXT", "TLSA"), ("10 mx.two.test.", "192.0.2.1", '"a" "b"', "3 1 0 00")))
def dns_replies(data: bytes) -> None:
    name = dns.name.from_text("one.test.")
    for kind in (MX, A, TXT, TLSA) if len(data) >= 10 else ():
        with suppress(BadReply):
            answer = answer_in(read_reply(b"id" + data, (name.to_wire() or b"") + bytes(4)), name, kind)
            hosts = [name for _, name in answer.records] if kind == MX else []
            assert not re.search(r"[^!-~]", "".join([answer.canonical, *hosts]))


@target(b"1h30m 2.5s", b"50MB", b"100/s", b"2027-03-01T09:00:00.5+01:00", b"[::1]:25")
def durations(data: bytes) -> None:
    text = _text(data)
    for read in (units.parse_size, units.Rate, units.parse_time, units.parse_endpoint):
        with suppress(ValueError):
            read(text)
    try:
        seconds = units.parse_duration(text)
    except ValueError:
        return
    assert abs(units.parse_duration(units.format_duration(seconds)) - seconds) < 0.001


@target(
    b'address,reason,expires\r\nana@one.test,manual,2030-01-01T00:00:00Z\r\n"Bo <bo@one.test>",bounce,\r\n',
    b"sep=;\nEmail;Type;Expires\n'=a@one.test;complaint;31/12/2030 10:00\nb@one.test;;48000\n",
)
def suppression_csv(data: bytes) -> None:
    def entries(text: str) -> list[Entry]:
        return [row for row in read_suppressions(text, NOW) if isinstance(row, Entry)]

    found = entries(data.decode(errors="replace"))
    exported = "".join(write_suppressions(found))
    assert [entry.address for entry in entries(exported)] == [entry.address for entry in found]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=30, show_default=True, help="For each target.")
@click.option(
    "--corpus",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keeps what was learned, and any input that fails. Default: a new temporary folder.",
)
def main(names: tuple[str, ...], seconds: int, corpus: Path | None) -> None:
    """Fuzz these targets, or all of them. Exits 1 if any fails."""
    corpus = corpus or Path(tempfile.mkdtemp(prefix="relay-fuzz-"))
    if len(names) != 1:  # libFuzzer never returns, so each target needs a process.
        command = [sys.executable, __file__, f"--seconds={seconds}", f"--corpus={corpus}"]
        failed = [name for name in names or TARGETS if subprocess.run([*command, name]).returncode]
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {corpus}" if failed else 0)
    (name,) = names
    function, seeds = TARGETS[name]
    (corpus / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / name / f"seed-{number}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        "-timeout=5",
        "-max_len=2048",
        f"-artifact_prefix={corpus}/{name}-",
    ]
    atheris.Setup([sys.argv[0], *options, str(corpus / name)], function)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
