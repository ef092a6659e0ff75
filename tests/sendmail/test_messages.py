"""What callers pass, and what arrives."""

import os
import pwd

import pytest

from relay.cli.sendmail import message

LOGIN = pwd.getpwuid(os.getuid()).pw_name


def body_of(mail):
    return mail.raw.partition(b"\r\n\r\n")[2]


@pytest.mark.relay(aliases={"root@*": ["ops@example.com"]})
@pytest.mark.parametrize(
    "arguments",
    [
        "-FCronDaemon -i -B8BITMIME -oem root",  # Debian's cron
        "-FCronDaemon -i -odi -oem -oi -t -f root",  # cronie
        "-ti",  # BusyBox crond
        "-t -i -froot@web1.test",  # PHP
        "-i -r root -- root",  # mailx
        "-i -f root@web1.test root",  # git send-email
        "-bm -Am -m -n -U -h 5 -L tag -O DeliveryMode=b -o i root",
    ],
)
def test_what_common_callers_pass(relay, run, arguments):
    text = b"From: root (Cron Daemon)\nTo: root\nSubject: Cron <root@web1> backup\n\none\n.\ntwo\n"
    assert run(*arguments.split(), stdin=text) == (0, "", "")
    mail = relay.wait_for_mail()
    assert mail.recipients == ["ops@example.com"]
    assert b"From: Cron Daemon <root@relay.test>\r\nTo: root@relay.test\r\n" in mail.raw
    assert body_of(mail) == b"one\r\n.\r\ntwo\r\n"


def test_recipients_come_from_the_headers_and_bcc_is_removed(relay, run):
    head = b'To: "D, A" <a@x.test>,\n b@x.test\nCC: t: c@x.test (C), a@x.test;\nBcc: d@x.test,\n\te@x.test\n'
    assert run("-t", "F <f@x.test>, g@x.test", stdin=head + b"\nBcc: in the body\n").status == 0
    mail = relay.wait_for_mail()
    assert sorted(mail.recipients) == [f"{name}@x.test" for name in "abcdefg"]
    assert head.partition(b"Bcc")[0].replace(b"\n", b"\r\n") in mail.raw
    assert b"d@x" not in mail.raw and b"e@x" not in mail.raw and body_of(mail) == b"Bcc: in the body\r\n"


def test_without_t_the_headers_name_nobody_but_bcc_is_still_removed(relay, run):
    run("a@x.test", stdin=b"To: b@x.test\nBcc: c@x.test\n\n")
    mail = relay.wait_for_mail()
    assert mail.recipients == ["a@x.test"] and "Bcc" not in mail.parsed


def test_resent_mail_goes_only_to_its_new_recipients(relay, run):
    run("-t", stdin=b"Resent-To: new@x.test\nResent-Bcc: hidden@x.test\nTo: old@x.test\n\n")
    mail = relay.wait_for_mail()
    assert mail.recipients == ["new@x.test", "hidden@x.test"] and b"hidden" not in mail.raw


def test_bare_names_in_a_list_are_completed_with_the_domain(relay, run):
    head = b"To: =?utf-8?q?Zo=C3=AB?= <zoe>, ops: bo, c@x.test;\n"
    run("-t", "-f", "www", stdin=head, settings='domain = "web1.test"')
    mail = relay.wait_for_mail("zoe@web1.test")
    assert (mail.sender, mail.recipients) == ("www@web1.test", ["zoe@web1.test", "bo@web1.test"])
    assert mail.parsed["To"] == "Zoë <zoe@web1.test>, ops: bo@web1.test, c@x.test;"


@pytest.mark.parametrize(
    ("arguments", "sender", "author"),
    [
        (["-F", "Zoë, at work"], f"{LOGIN}@relay.test", f'"Zoë, at work" <{LOGIN}@relay.test>'),
        (["-f", "App <app@x.test>"], "app@x.test", "app@x.test"),
        (["-f", "<>"], "", f"{LOGIN}@relay.test"),
        (["-f", "a@x.test", "-F", "A\nBcc: b@x.test"], "a@x.test", '"A Bcc: b@x.test" <a@x.test>'),
    ],
)
def test_a_missing_from_is_added(relay, run, arguments, sender, author):
    run(*arguments, "ana@x.test")
    mail = relay.wait_for_mail()
    assert (mail.sender, mail.parsed.get_all("From"), mail.parsed["Bcc"]) == (sender, [author], None)


@pytest.mark.parametrize(
    ("arguments", "given", "body"),
    [
        ([], b"Subject: x\n\none\n.\ntwo\n", b"one\r\n"),
        ([], b"Subject: x\r\n\r\n..\r\n.one\r\n.\r\ntwo\r\n", b"..\r\n.one\r\n"),
        (["-oi"], b".\nno header, no last line end", b".\r\nno header, no last line end\r\n"),
        ([], b"From root Sat Jan  2 08:00:00 2027\nSubject: x\n\nFrom here\n", b"From here\r\n"),
        ([], b"Subject: caf\xe9\n\n\xe9\xff\x80\n", b"\xe9\xff\x80\r\n"),
        ([], b"", b""),
    ],
    ids=["dot", "crlf", "no header", "mbox", "latin-1", "empty"],
)
def test_the_body_arrives_unharmed(relay, run, arguments, given, body):
    assert run(*arguments, "ana@x.test", stdin=given).status == 0
    assert body_of(relay.wait_for_mail()) == body


def test_international_and_odd_addresses_arrive(relay, run):
    assert run("--", "zoë@bücher.test", '"a b"@x.test', "-dash@x.test").status == 0
    relay.settle()
    assert sorted(relay.sink.delivered) == ['"a b"@x.test', "-dash@x.test", "zoë@xn--bcher-kva.test"]


def test_report_options_reach_the_relay(relay, run):
    result = run("-v", "-N", "success,failure", "-R", "hdrs", "-V", "id=1 +", "-fa@x.test", "b@x.test")
    assert result.out == f"Queued as {relay.wait_for_event('accepted').queue_id}\n"
    report = relay.wait_for_mail("a@x.test")
    assert b"Original-Envelope-Id: id=1 +\r\n" in report.raw and b"Action: relayed" in report.raw


@pytest.mark.relay(limits={"recipients": 2})
def test_more_recipients_than_the_relay_takes_at_once_each_get_one_copy(relay, run):
    everyone = [f"u{n}@x.test" for n in range(5)]
    assert run(*everyone).status == 0
    relay.settle()
    assert sorted(relay.sink.delivered) == everyone


@pytest.mark.relay(mx=True)
def test_a_partial_refusal_is_reported_and_the_rest_is_sent(relay, run):
    result = run("ana@example.com", "bo@typo.test", "\x1b[2J..@x.test", "c@x.test>\r\nRSET")
    assert result.status == os.EX_NOUSER and "\x1b" not in result.err
    assert "sendmail: bo@typo.test: 550 5.1.2" in result.err and result.err.count("501 5.1.3") == 2
    assert f"queued for the other recipients as {relay.wait_for_event('accepted').queue_id}" in result.err
    assert relay.wait_for_mail().recipients == ["ana@example.com"]


@pytest.mark.relay(limits={"message_size": 1000})
@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "said"),
    [
        ([], b"", os.EX_USAGE, "no recipients: name some, or use -t"),
        (["-Z", "a"], b"", os.EX_USAGE, "option -Z not recognized"),
        (["a", "-f"], b"", os.EX_USAGE, "option -f requires argument"),
        (["-bd"], b"", os.EX_USAGE, "use `relay run`"),
        (["-N", "never,delay", "a"], b"", os.EX_USAGE, "-N takes"),
        (["-R", "all", "a"], b"", os.EX_USAGE, "-R takes"),
        (["-V", "a\r\nb", "a"], b"", os.EX_USAGE, "-V takes"),
        (["-t"], b"To: nobody:;\n\n", os.EX_DATAERR, "no recipients"),
        (["-f", "a@@x.test", "a"], b"", os.EX_DATAERR, "bad sender address"),
        (["a"], b"x\n" * 1000, os.EX_DATAERR, "552 5.3.4"),
        (["a"], b"X-Relay-Lifetime: soon\n\n", os.EX_DATAERR, "X-Relay-Lifetime"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_its_exit_code_and_queues_nothing(relay, run, arguments, stdin, status, said):
    result = run(*arguments, stdin=stdin)
    assert result.status == status and said in result.err and not relay.rows()


@pytest.mark.parametrize("arguments", [["a"], ["-i", "a"]])
def test_endless_input_is_not_read_to_its_end(run, monkeypatch, arguments):
    monkeypatch.setattr(message, "LARGEST", 100)
    assert run(*arguments, stdin=b"y\n" * 1000)[::2] == (
        65,
        "sendmail: the message is larger than 100 bytes\n",
    )


def test_a_scripts_output_is_not_taken_for_a_header(relay, run):
    assert run("a@x.test", stdin=b"12:30:01 backup failed\n12:30:02 giving up\n").status == 0
    assert body_of(relay.wait_for_mail()) == b"12:30:01 backup failed\r\n12:30:02 giving up\r\n"


def test_line_ends_that_were_converted_twice_do_not_expose_bcc(relay, run):
    assert run("-t", stdin=b"To: a@x.test\r\r\nBcc: b@x.test\r\r\n\r\r\nHi\r\r\n").status == 0
    mail = relay.wait_for_mail()
    assert mail.recipients == ["a@x.test", "b@x.test"] and b"b@x" not in mail.raw


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_with_a_byte_order_mark_keeps_its_header(relay, run, codec):
    text = "Bcc: hidden@x.test\r\nSubject: Report\r\n\r\nHello\r\n"
    assert run("-t", stdin=text.encode(codec)).status == 0
    mail = relay.wait_for_mail("hidden@x.test")
    assert (mail.subject, mail.text) == ("Report", "Hello\n") and b"Bcc" not in mail.raw


def test_error_modes_are_ignored_and_untidy_addresses_mended(relay, run):
    assert run("-em", "-eq", "-f", "App <<app@x.test.>>", "Ana <ta..ro@x.test>").status == 0
    mail = relay.wait_for_mail()
    assert (mail.sender, mail.recipients) == ("app@x.test", ['"ta..ro"@x.test'])


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (b"Backup server", b"Backup server <app@x.test>"),
        (b'"Backup server"', b"Backup server <app@x.test>"),
        (b"Lee, Ana <ana@x.test>", b"Lee, Ana <ana@x.test>"),
    ],
)
def test_a_name_is_not_completed_as_if_it_were_a_login(relay, run, given, sent):
    run("-f", "app@x.test", "b@x.test", stdin=b"From: %s\nTo: all staff\n\n" % given)
    raw = relay.wait_for_mail().raw
    assert b"\nFrom: %s\r\n" % sent in raw and b"\nTo: all staff\r\n" in raw


@pytest.mark.relay(destinations={"example.net": {"max_queued": 1}})
def test_the_exit_code_invites_no_retry_once_some_recipients_are_queued(relay, run):
    relay.send("full@example.net")
    relay.settle()
    assert run("a@example.net").status == os.EX_UNAVAILABLE
    result = run("a@example.net", "b@x.test")
    assert result.status == os.EX_NOUSER and "a@example.net: 452" in result.err
    assert relay.wait_for_mail().recipients == ["b@x.test"]
