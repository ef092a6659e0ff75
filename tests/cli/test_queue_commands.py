import os
import pty
import subprocess
import threading
from contextlib import suppress

import pytest

from relay.admin.operations import catalog
from relay.admin.operations.requests import Feedback
from relay.store.folder import DataFolder

FULL = "452 4.2.2 Mailbox full \x1b[2J [bold]x[/bold]"


@pytest.fixture
def deferred(relay):
    relay.sink.on("rcpt", FULL)
    names = [relay.send(f"{name}@example.net", subject="[red]Hi[/]") for name in "abc"]
    relay.settle()
    return names


def on_a_terminal(cli, *words, typed=b"", columns=120):
    ours, theirs = pty.openpty()
    environ = os.environ | {"COLUMNS": str(columns), "TERM": "xterm"}
    with subprocess.Popen(
        cli.command(*words), stdin=theirs, stdout=theirs, stderr=theirs, env=environ
    ) as process:
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    return process.returncode, shown.decode()


@pytest.mark.parametrize("running", [True, False])
def test_commands_do_the_same_whether_or_not_the_relay_runs(relay, cli, deferred, running):
    if not running:
        relay.stop()
    assert "Holding 1 recipient." in cli("queue", "hold", deferred[1]).stdout
    assert cli.rows("queue", "cancel", "--recipient", "c@*")[0]["changed"] == 1
    rows = cli.rows("queue", "list", "--cause", "mailbox_full")
    assert [(row["recipient"], row["state"]) for row in rows] == [
        ("a@example.net", "queued"),
        ("b@example.net", "held"),
    ]
    assert cli.rows("queue", "list", "--group-by", "domain") == [{"domain": "example.net", "recipients": 2}]
    [status] = cli.rows("status")
    assert (status["running"], status["queued"], status["held"]) == (running, 1, 1)
    assert "1 queued, 1 held" in cli("status").stdout
    cli("destinations", "pause", "example.net", "--for", "1h")
    assert "An operator paused" in cli("queue", "show", deferred[0]).stdout
    assert "Paused by an operator" in cli("destinations", "list", "--troubled").stdout
    assert [event["queue_id"] for event in cli.rows("events", "--type", "cancelled")] == [deferred[2]]
    cli("destinations", "resume", "example.net")
    relay.sink.on("rcpt")
    cli("queue", "release", "--all")
    if not running:
        assert not relay.mail
        relay.start()
    relay.advance("5m")
    assert sorted(relay.sink.delivered) == ["a@example.net", "b@example.net"]


def test_remote_text_stays_text(cli, deferred):
    for words in (("queue", "show", deferred[0]), ("queue", "list"), ("events",)):
        shown = cli(*words).stdout
        assert "[bold]x[/bold]" in shown and "\x1b" not in shown
    _, shown = on_a_terminal(cli, "queue", "show", deferred[0])
    assert "[red]Hi[/]" in shown and "[bold]x[/bold]" in shown and "\x1b[2J" not in shown


def test_a_bulk_cancel_needs_a_filter_and_asks_on_a_terminal(relay, cli, deferred):
    assert "--all" in cli("queue", "cancel", status=2).stderr
    assert "would cancel 3" in cli("queue", "cancel", "--all", "--dry-run").stdout
    status, shown = on_a_terminal(cli, "queue", "cancel", "--all", typed=b"n\n")
    assert status == 1 and "Cancel 3 recipients" in shown and not relay.events("cancelled")
    assert "Cancelled 3" in on_a_terminal(cli, "queue", "cancel", "--all", typed=b"y\n")[1]


def test_mistakes_get_a_reason_and_an_exit_code(cli, deferred):
    assert "16 hexadecimal" in cli("queue", "show", "nope", status=2).stderr
    assert "no message" in cli("queue", "show", "0" * 16, status=1).stderr
    assert "is for failed mail" in cli("queue", "resend", deferred[0], status=1).stdout
    assert "not a duration" in cli("queue", "list", "--older-than", "5", status=2).stderr
    assert "'status'" in cli("stats", status=2).stderr
    cli("queue", "list", "--subject", "\udcff", status=2)


def test_a_mistake_in_the_settings_does_not_lock_the_operator_out(relay, cli):
    cli.config.write_text(cli.config.read_text() + "typo = 1\n")
    assert cli.rows("status")[0]["running"]


def test_looking_creates_no_queue(cli, tmp_path):
    for words in (
        ("status",),
        ("queue", "list"),
        ("events",),
        ("drain",),
        ("send", "a@example.net"),
        ("backup", "b"),
    ):
        assert "relay-data" in cli(*words, status=1).stderr
    assert list(tmp_path.iterdir()) == [cli.config]


def test_a_command_waits_for_the_lock(cli, tmp_path):
    cli("suppressions", "add", "gone@example.net")
    folder = DataFolder(tmp_path / "relay-data")
    folder.lock()
    threading.Timer(0.2, folder.unlock).start()
    assert len(cli.rows("suppressions", "list")) == 1


def test_a_blocked_pipe_keeps_no_relay_out_and_a_closed_one_is_quiet(relay, cli, spawn):
    cli("suppressions", "import", "-", input="".join(f"user{n}@example.net\n" for n in range(5000)))
    relay.stop()
    pager = spawn("suppressions", "list", "--json")
    pager.stdout.readline()
    relay.start()
    pager.stdout.close()
    assert pager.stderr.read() == ""


def test_import_reports_lines_and_export_reads_back(relay, cli, tmp_path):
    (tmp_path / "in.csv").write_text("email,note\nana@example.net,Grüße\nnonsense,x\n", "utf-16")
    assert "--encoding" in cli("suppressions", "import", "in.csv", status=1).stderr
    result = cli("suppressions", "import", "in.csv", "--encoding", "utf-16", status=1)
    assert "Line 3" in result.stderr and "Imported 1 address" in result.stdout
    cli("suppressions", "add", "bo@example.net", "--for", "30d")
    before = cli.rows("suppressions", "list")
    cli("suppressions", "export", "out.csv")
    cli("suppressions", "remove", "ana@example.net", "BO@example.net")
    cli("suppressions", "remove", "ana@example.net", status=1)
    cli("suppressions", "import", "out.csv")
    assert cli.rows("suppressions", "list") == before and before[0]["detail"] == "Grüße"


def test_send_reports_the_fate(relay, cli):
    assert "Delivered to" in cli("send", "ana@example.net").stdout
    rows = cli.rows("send", "unknown@example.net", "greylist@example.net", status=1)
    assert [(row["state"], row["cause"]) for row in rows] == [
        ("failed", "bad_mailbox"),
        ("queued", "greylisted"),
    ]


def test_drain_says_what_is_left(relay, cli, deferred):
    cli("queue", "hold", deferred[0])
    assert "3 recipients (1 held" in cli("drain", "--timeout", "10ms", status=1).stdout
    assert "Left in the queue: 3 recipients" in cli("drain", "--due").stdout
    assert "draining" in cli("send", "ana@example.net", status=1).stderr
    cli("queue", "cancel", "--all")
    assert "empty" in cli("drain").stdout
    cli("drain", "--undo")
    relay.send()


def test_following_events_goes_on_after_a_restart(relay, spawn):
    first = relay.send()
    follower = spawn("events", "--follow", "--type", "accepted")
    assert first in follower.stdout.readline()
    relay.restart()
    assert relay.send() in follower.stdout.readline()


def test_backup_takes_a_live_queue(relay, cli, deferred, tmp_path):
    assert cli.rows("backup", "copy")[0]["waiting"] == 3
    cli.configure(data_dir="copy")
    assert [row["queue_id"] for row in cli.rows("queue", "list")] == deferred


def test_list_and_show_tell_of_a_later_complaint(relay, cli):
    name = relay.send()
    relay.settle()
    complaint = Feedback(type="complained", recipient="ana@example.net", queue_id=name)
    relay.call(relay.app.operations.call, catalog.FEEDBACK, complaint)
    assert "delivered, complained" in cli("queue", "list", name).stdout
    assert "It drew a complaint" in " ".join(cli("queue", "show", name).stdout.split())
