"""Mail that the relay cannot take yet."""

import errno
import itertools
import os
import smtplib
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from relay.cli.sendmail import connection
from relay.config.sendmail import load_sendmail
from relay.testing import Hang
from tests.clients.secured import PASSWORD, USER, password_hash
from tests.sendmail.running import SCRIPTS, clean_environment
from tests.sendmail.test_session import WHOLE, codes

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def run(run):
    return partial(run, settings='spool = "spool"\ndomain = "x.test"')


@pytest.fixture
def spooled(relay, run, spool):
    """Spools a message while the relay is stopped, and gives its file."""

    def spooled(*arguments, **more):
        relay.stop()
        status, out, err = run("-v", *arguments, **more)
        assert (status, err) == (0, "")
        relay.start()
        return spool / out.removeprefix("Spooled as ").strip()

    return spooled


@pytest.fixture
def lose_a_250(monkeypatch):
    """After a call of this, the next message reaches the relay, but its answer is lost."""
    getreply, losses = smtplib.SMTP.getreply, []

    def lossy(smtp):
        reply = getreply(smtp)
        if b"Queued as" in reply[1] and losses:
            raise losses.pop()
        return reply

    monkeypatch.setattr(smtplib.SMTP, "getreply", lossy)
    return lambda: losses.append(ConnectionResetError())


def sent(relay):
    relay.settle()
    return sorted(relay.sink.delivered)


def test_a_spooled_message_arrives_as_it_would_have(relay, run, spool, spooled):
    text = b"To: a@x.test\nBcc: b@x.test\nSubject: Caf\xc3\xa9\n\n.\n..\n\xff\n"
    arguments = ["-t", "-i", "-F", "Cron", "-f", "cron", "-N", "never", "-V", "job 7"]
    assert run(*arguments, stdin=text) == (0, "", "") and not spool.exists()
    file = spooled(*arguments, stdin=text)
    assert file.stat().st_mode & 0o777 == 0o600 and "waiting: b@x.test" in run("-bp").out
    assert run("-q") == (0, "", "") and not os.listdir(spool) and "no messages" in run("-bp").out
    assert sent(relay) == ["a@x.test", "a@x.test", "b@x.test", "b@x.test"]
    direct, late = relay.mail
    assert late.raw.partition(b"\r\nTo:")[2] == direct.raw.partition(b"\r\nTo:")[2]
    assert late.sender == "cron@x.test" and b"X-Relay" not in late.raw and b"b@x.test" not in late.raw
    assert {(row.notify, row.message.options.envid) for row in relay.rows()} == {("NEVER", "job+207")}


def test_bad_addresses_are_refused_at_once_even_while_the_relay_is_away(relay, run, spool):
    relay.stop()
    assert run("-f", "a@@", "a@x.test").status == os.EX_DATAERR and not spool.exists()
    status, _, err = run("a@@", "b@x.test")
    assert status == os.EX_NOUSER and "spooled for the other recipients" in err


@pytest.mark.parametrize("reply", ["451 4.3.0 Later", Hang])
@pytest.mark.parametrize("stage", ["greeting", "mail", "rcpt", "end"])
@pytest.mark.parametrize("arguments", [["root"], ["-bs"]])
def test_a_relay_that_defers_or_hangs_costs_no_mail(relay, run, spool, monkeypatch, arguments, stage, reply):
    server = relay.add_host("other.test")
    server.on(stage, reply)
    with monkeypatch.context() as patch:
        patch.setattr(connection, "_TIMEOUT_WITH_SPOOL", 0.05 if reply is Hang else 10)
        assert run(*arguments, stdin=WHOLE, url=f"smtp://{server.address}")[::2] == (0, "")
    assert run("-q").status == 0 and sent(relay) == ["root@x.test"] and not os.listdir(spool)


def test_each_recipient_has_its_own_fate(relay, run, spool, spooled):
    file = spooled("a@x.test", "later@x.test", "never@x.test")
    server = relay.add_host("other.test")
    server.on("rcpt", "451 4.3.0 Later", None, to="later@*")
    server.on("rcpt", "550 5.1.1 Who?", None, to="never@*")
    flush = partial(run, url=f"smtp://{server.address}")
    first = flush("-q")
    assert first.status == 0 and f"{file.name}: given up, and kept in {spool}: never@x.test: 550" in first.err
    assert [flush("-q"), flush("-q")] == [(0, "", "")] * 2 and server.delivered == [
        "a@x.test",
        "later@x.test",
    ]
    assert "given up: never@x.test\n    (never@x.test: 550 5.1.1 Who?)" in run("-bp").out
    assert flush(f"-qI{file.name}").status == 0 and len(server.delivered) == 3 and not file.exists()
    assert flush("-qI", file.name).status == os.EX_NOINPUT


@pytest.mark.parametrize(
    ("reply", "connections"),
    [("550 5.1.1 Who?", [1, 1, 1]), ("451 4.3.0 Later", [1, 1, 1]), ("421 4.3.2 Closing", [1, 2, 2])],
)
def test_a_run_keeps_its_connection_for_as_long_as_it_works(relay, run, spooled, reply, connections):
    for name in ("a", "refused", "b", "c"):
        spooled(f"{name}@x.test")
    server = relay.add_host("other.test")
    server.on("rcpt", reply, to="refused@*")
    assert run("-q", url=f"smtp://{server.address}").status == 0
    assert server.delivered == ["a@x.test", "b@x.test", "c@x.test"]
    assert [mail.connection for mail in relay.mail] == connections


def test_mail_is_given_up_after_five_days_even_while_the_relay_is_away(relay, run, spooled):
    young, old = spooled("young@x.test"), spooled("old@x.test")
    for file, days in ((young, 4.9), (old, 5.1)):
        os.utime(file, (time.time() - days * 86400,) * 2)
    relay.stop()
    assert f"{old.name}: given up" in run("-q").err
    relay.start()
    assert run("-q") == (0, "", "") and sent(relay) == ["young@x.test"] and old.exists()


@pytest.mark.parametrize("arguments", [["root"], ["-bs"]])
def test_a_lost_250_repeats_nothing(relay, run, spool, lose_a_250, arguments):
    lose_a_250()
    assert run(*arguments, stdin=WHOLE).status == 0 and os.listdir(spool)
    assert run("-q").status == 0 and sent(relay) == ["root@x.test"] and not os.listdir(spool)


def test_a_lost_250_repeats_nothing_though_the_relay_then_takes_other_recipients(
    relay, run, spool, lose_a_250
):
    relay.reload(destinations={"full.test": {"max_queued": 1}})
    relay.send("greylist@full.test")
    lose_a_250()
    assert run("a@x.test", "b@full.test").status == 0
    relay.reload(destinations={"full.test": {"max_queued": 9}}, limits={"recipients": 1})
    assert run("-q").status == 0 and sent(relay) == ["a@x.test", "b@full.test"] and not os.listdir(spool)


def dying(step, tmp_path, *arguments):
    command = [sys.executable, "-P", Path(__file__).with_name("dying.py"), str(step), *arguments]
    environment = clean_environment(RELAY_SENDMAIL_CONFIG=str(tmp_path / "usual.toml"))
    return subprocess.run(
        command, input=b"Subject: x\n\nWhole\n", env=environment, capture_output=True
    ).returncode


def test_a_run_that_is_killed_at_any_step_sends_once(relay, run, spool, tmp_path):
    relay.reload(limits={"recipients": 1})
    away = relay.add_host("other.test")
    away.on("mail", "451 4.3.0 Later")
    for step in itertools.count(1):
        run(f"a{step}@x.test", f"b{step}@x.test", url=f"smtp://{away.address}")
        run("-bp")  # This points the settings at the relay again.
        status = dying(step, tmp_path, "-q")
        assert run("-q") == (0, "", "") and not os.listdir(spool)
        if status == 0:
            break
    assert step > 20 and sent(relay) == sorted(f"{name}{n + 1}@x.test" for name in "ab" for n in range(step))


def test_spooling_that_is_killed_leaves_the_whole_message_or_nothing(relay, run, spool, tmp_path):
    run("-bp")
    relay.stop()
    last = next(step for step in itertools.count(1) if dying(step, tmp_path, f"{step}@x.test") == 0)
    relay.start()
    for file in spool.glob(".*"):
        os.utime(file, (0, 0))
    assert run("-q") == (0, "", "") and not os.listdir(spool)
    assert f"{last}@x.test" in sent(relay) and len(relay.mail) < last
    assert {mail.text for mail in relay.mail} == {"Whole\n"}


def test_runs_side_by_side_send_each_message_once(relay, run, spool, tmp_path):
    relay.stop()
    wanted = [f"{number:02}@x.test" for number in range(30)]
    for recipient in wanted:
        run(recipient)
    relay.start()
    environment = clean_environment(RELAY_SENDMAIL_CONFIG=str(tmp_path / "usual.toml"))
    runs = [subprocess.Popen([SCRIPTS / "relay-sendmail", "-q"], env=environment) for _ in range(3)]
    assert [one.wait() for one in runs] == [0] * 3 and sent(relay) == wanted and not relay.log("repeated")


@pytest.mark.parametrize("arguments", [["root"], ["-bs"]])
def test_a_full_disk_is_reported_and_leaves_nothing(relay, run, spool, monkeypatch, arguments):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    relay.stop()
    spool.mkdir()
    monkeypatch.setattr(os, "fsync", full)
    status, out, err = run(*arguments, stdin=WHOLE)
    assert status == os.EX_UNAVAILABLE and "No space left" in err and "Spooled" not in out
    assert not os.listdir(spool)


def test_what_sendmail_did_not_write_is_passed_over(relay, run, spool, spooled, tmp_path):
    good, cut, loose, edited = (spooled(f"{name}@x.test", "-N", "never") for name in "abcd")
    os.truncate(cut, cut.stat().st_size - 1)
    loose.chmod(0o666)
    edited.write_bytes(edited.read_bytes().replace(b"NEVER", b"NEVER\\r\\nRCPT TO:<e@x.test>"))
    (tmp_path / "other").write_text("private")
    strays = [spool / f"{number:026}" for number in range(5)]
    strays[0].symlink_to(tmp_path / "other")
    strays[1].hardlink_to(good)
    os.mkfifo(strays[2])
    strays[3].mkdir()
    strays[4].write_text("\n" + "[" * 100_000)
    assert run("-bp").out.count("cannot be sent") == 8
    assert run("-q").err.count("passed over") == 8 and sent(relay) == ["a@x.test"]
    assert (tmp_path / "other").read_text() == "private"


@as_root
def test_a_files_owner_is_its_sender(relay, run, spool, spooled):
    os.chown(spooled("a@x.test"), NOBODY, NOBODY)
    assert spool.stat().st_mode & 0o7777 == 0o1777 and run("-q").status == 0
    mail = relay.wait_for_mail()
    assert mail.sender == "nobody@x.test" and f"(from userid {NOBODY})".encode() in mail.raw


@as_root
@pytest.mark.relay(
    listeners=[{"auth_without_tls": True}], users={USER: {"password_hash": password_hash(PASSWORD)}}
)
def test_root_does_not_lend_its_login(relay, run, spooled):
    os.chown(spooled("a@x.test"), NOBODY, NOBODY)
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as password:  # Other users cannot enter tmp_path.
        print(PASSWORD, file=password, flush=True)
        login = f'spool = "spool"\ntls = "off"\nusername = "{USER}"\npassword_file = "{password.name}"'
        assert "its owner cannot read the password" in run("-q", settings=login).err and not relay.rows()
        os.chmod(password.name, 0o644)
        assert run("-q", settings=login) == (0, "", "") and sent(relay) == ["a@x.test"]


@pytest.mark.relay(
    listeners=[{"auth_without_tls": True}], users={USER: {"password_hash": password_hash(PASSWORD)}}
)
def test_mail_waits_for_a_wrong_password_to_be_mended(relay, run):
    login = f'spool = "spool"\ntls = "off"\nusername = "{USER}"\npassword = '
    status, _, err = run("a@x.test", settings=login + '"old"')
    assert status == 0 and "spooled, since the login was refused" in err
    assert "still waits" in run("-q", settings=login + '"old"').err
    assert run("-q", settings=login + f'"{PASSWORD}"').status == 0 and sent(relay) == ["a@x.test"]


def test_a_session_keeps_the_relays_refusals_and_goes_on_without_it(relay, run, spool):
    relay.reload(delivery={"only_to": ["root@*"], "others": "refuse"})
    script = WHOLE.replace(b"<root>", b"<root> NOTIFY=NEVER\r\nRCPT TO:<b@x.test>\r\nRCPT TO:<c@@>")
    assert (
        codes(run("-bs", stdin=script)) == [220, 250, 250, 250, 550, 501, 354, 250, 221]
        and not spool.exists()
    )
    relay.stop()
    assert codes(run("-bs", stdin=script)) == [220, 250, 250, 250, 250, 501, 354, 250, 221]
    assert run("-bs", stdin=WHOLE.partition(b"\r\n.\r\n")[0]).status == os.EX_DATAERR
    relay.start()
    assert "b@x.test: 550" in run("-q").err and sent(relay) == ["root@x.test"] * 2
    assert {mail.text for mail in relay.mail} == {".dot\n"} and {row.notify for row in relay.rows()} == {
        "NEVER"
    }


def test_the_spool_serves_only_the_machines_own_relay(tmp_path, spool):
    (tmp_path / "usual.toml").write_text('url = "smtp://a.test"\nspool = "spool"')
    (tmp_path / "mine").mkdir()
    for folder, expected in ((tmp_path, spool), (tmp_path / "mine", None)):
        (folder / "relay.toml").touch()
        assert load_sendmail(folder / "relay.toml", {}).spool == expected
    assert load_sendmail(None, {"RELAY_SENDMAIL_URL": "smtp://b.test"}).spool is None


def test_newaliases_checks_the_file_and_bare_names_use_it_whatever_their_domain(relay, run, tmp_path):
    assert run("-bi") == (0, "There is nothing to check: no relay on this machine has an aliases_file.\n", "")
    (tmp_path / "relay.toml").write_text('hostname = "relay.test"\naliases_file = "aliases"\ntypo = 1')
    (tmp_path / "aliases").write_text("root: a@y.test\nftp: |cat")
    assert run("-bi").status == os.EX_CONFIG and "aliases, line 2" in run("-I").err
    (tmp_path / "aliases").write_text("root: a@y.test\nftp: ana\nftp: root")
    (tmp_path / "newaliases").symlink_to(SCRIPTS / "relay-sendmail")
    environment = clean_environment(RELAY_CONFIG=str(tmp_path / "relay.toml"))
    done = subprocess.run(
        [tmp_path / "newaliases"], env=environment, capture_output=True, text=True, check=True
    )
    assert "line 3: is ignored" in done.stderr and "mail ends at ana@relay.test" in done.stderr
    relay.reload(aliases_file=str(tmp_path / "aliases"))
    assert [run(name).status for name in ("root", "root@x.test")] == [0, 0]
    assert sent(relay) == ["a@y.test", "root@x.test"]


@pytest.mark.parametrize("settings", ["", 'spool = "spool"'])
def test_a_session_gives_a_bare_name_to_the_aliases_file(relay, run, tmp_path, settings):
    (tmp_path / "aliases").write_text("root: a@y.test")
    relay.reload(aliases_file=str(tmp_path / "aliases"), delivery={"only_to": "*@y.test", "others": "refuse"})
    assert run("-bs", stdin=WHOLE, settings=f'domain = "x.test"\n{settings}').status == 0
    assert sent(relay) == ["a@y.test"]


def test_mail_waits_while_a_list_is_being_rewritten(relay, run, spool, tmp_path):
    (tmp_path / "aliases").write_text("root: staff\nstaff: :include:staff\nftp: staff, /dev/null")
    (tmp_path / "staff").touch()
    relay.reload(aliases_file=str(tmp_path / "aliases"), aliases={"*null*@*": "no@y.test"})
    assert run("ftp").status == 0 and not spool.exists()
    assert run("root").status == 0 and "450 4.2.4" in run("-bp").out
    (tmp_path / "staff").write_text("a@y.test")
    assert run("-q") == (0, "", "") and sent(relay) == ["a@y.test"]
