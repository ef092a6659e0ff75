"""`sendmail -bs`."""

import os
import subprocess

import pytest

from relay.cli.sendmail import handover
from tests.sendmail.running import SCRIPTS, clean_environment

OPENING = b"HELO app.test\r\nMAIL FROM:<app@x.test>\r\nRCPT TO:<root>\r\nDATA\r\n"
WHOLE = OPENING + b"Subject: Hi\r\n\r\n..dot\r\n.\r\nQUIT\r\n"


def codes(result):
    return [int(line[:3]) for line in result.out.splitlines()]


@pytest.mark.parametrize("line_end", [b"\r\n", b"\n"])
def test_a_script_is_delivered(relay, run, line_end):
    result = run("-bs", "-i", stdin=WHOLE.replace(b"\r\n", line_end), settings='domain = "x.test"')
    assert (result.status, codes(result)) == (0, [220, 250, 250, 250, 354, 250, 221])
    assert relay.wait_for_mail("root@x.test").text == ".dot\n"


def test_a_dot_between_bare_line_feeds_does_not_end_a_crlf_message(relay, run):
    assert run("-bs", stdin=OPENING + b"\r\none\n.\nQUIT\r\n.\r\n", settings='domain = "x.test"').status == 0
    assert relay.wait_for_mail().text == "one\n.\nQUIT\n"


def test_a_relay_that_is_down_gives_4xx_and_a_failing_exit(relay, run):
    relay.stop()
    result = run("-bs", stdin=WHOLE)
    assert result.status == os.EX_UNAVAILABLE and codes(result)[:5] == [220, 250, 451, 503, 503]


def test_it_can_wait_for_the_relay(relay, run, monkeypatch):
    relay.stop()
    monkeypatch.setattr(handover, "sleep", lambda _: relay.start())
    assert run("-bs", stdin=WHOLE, settings='wait = "1m"\ndomain = "x.test"').status == 0
    relay.wait_for_mail()


def test_a_message_without_its_final_dot_is_not_sent(relay, run):
    result = run("-bs", stdin=OPENING + b"Half\r\n" * 20_000, settings='domain = "x.test"')
    assert result.status == os.EX_DATAERR and not relay.rows()


def test_a_worker_hears_each_reply_and_outlives_a_restart(relay):
    environment = clean_environment(RELAY_SENDMAIL_URL=f"smtp://{relay.addresses[0]}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [SCRIPTS / "relay-sendmail", "-bs"], env=environment, bufsize=0, **pipes
    ) as process:

        def ask(*lines):
            return [
                process.stdin.write(line + b"\r\n") and int(process.stdout.readline()[:3]) for line in lines
            ]

        assert process.stdout.readline().startswith(b"220 ")
        assert ask(b"MAIL FROM:<>", b"RCPT TO:<a@@>", b"RCPT TO:<a@x.test>") == [250, 501, 250]
        relay.stop()
        assert ask(b"DATA")[0] // 100 == 4
        relay.start()
        assert ask(b"RSET", b"MAIL FROM:<>", b"RCPT TO:<a@x.test>", b"DATA", b".") == [
            250,
            250,
            250,
            354,
            250,
        ]
    relay.wait_for_mail("a@x.test")
