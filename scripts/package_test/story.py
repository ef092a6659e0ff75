"""The package's life on a fresh machine. scripts/test-deb runs this as root in the system that it boots."""

import email
import shutil
import socket
import subprocess
import time
from pathlib import Path

SPOOL, SETTINGS, SINK = Path("/var/spool/relay"), Path("/etc/relay/relay.toml"), Path("/srv/sink")
expected: dict[str, str] = {}  # The text of each message, by subject.


def sh(command: str, user: str = "root", *, succeeds: bool = True) -> str:
    done = subprocess.run(
        ["runuser", "-u", user, "--", "sh", "-ec", command], cwd="/", capture_output=True, text=True
    )
    assert (done.returncode == 0) is succeeds, (
        f"{command}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return done.stdout + done.stderr


def until(condition, what: str) -> None:
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline, f"gave up on {what}\n{sh('mailq || true; journalctl -n 40')}"
        time.sleep(0.2)


def start_sink() -> None:
    sh(f"systemd-run --collect --unit sink /usr/lib/relay/bin/relay sink --store {SINK}")
    until(is_sink_listening, "the sink")


def is_sink_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 2526)) == 0


def send_by_php(when: str) -> None:
    sh(f"""php -r 'exit(mail("ana@example.net", "PHP {when}", "Before\\n.\\nAfter") ? 0 : 1);'""", "www-data")
    expected[f"PHP {when}"] = "Before\n.\nAfter"
    for mode, dsn in {"-bs": "sendmail://default", "-t": "native://default"}.items():
        sh(f"php /mnt/symfony.php {dsn} 'Symfony {mode} {when}'", "www-data")
        expected.update({f"Symfony {mode} {when} {number}": "Before\n.\nAfter" for number in (1, 2)})


def send_by_cron(when: str) -> None:
    """Cron runs its @reboot jobs when it starts without this mark, which spares a wait for the minute."""
    Path("/etc/cron.d/story").write_text(f"@reboot ana echo {when}\n")
    before = len(list(SPOOL.iterdir()))
    sh("rm -f /run/crond.reboot; systemctl reset-failed cron; systemctl restart cron")
    expected[subject := f"Cron <ana@{socket.gethostname()}> echo {when}"] = when
    until(lambda: len(list(SPOOL.iterdir())) > before or subject in dict(arrived()), "cron")


def arrived() -> list[tuple[str, str]]:
    messages = [email.message_from_string(path.read_text()) for path in SINK.glob("*.eml")]
    return sorted((one["Subject"] or "", one.get_payload(decode=True).decode().strip()) for one in messages)


def check_all_arrived_once(what: str) -> None:
    until(lambda: not any(SPOOL.iterdir()) and len(arrived()) >= len(expected), what)
    assert arrived() == sorted(expected.items()), arrived()
    print(f"ok: {what} ({len(expected)} messages so far, each once)")


def is_active(unit: str) -> bool:
    return subprocess.call(["systemctl", "--quiet", "is-active", unit]) == 0


def install() -> None:
    sh("useradd ana; echo 'ana: ops@example.net' >/etc/aliases; echo relay-test.example.com >/etc/mailname")
    sh("dpkg -i /mnt/1.deb")
    assert is_active("relay") and is_active("relay-spool.timer")
    assert sh("dpkg-query -Wf '${Provides}' relay-mta") == "mail-transport-agent"
    assert sh("stat -c '%a %U' /var/spool/relay /var/lib/relay").split() == ["1777", "root", "700", "relay"]
    SETTINGS.write_text(SETTINGS.read_text() + '[[routes]]\nhosts = ["127.0.0.1:2526"]\n')
    start_sink()
    sh("systemctl reload relay; newaliases")
    until(lambda: "reloaded" in sh("journalctl -u relay"), "the reload")
    send_by_php("up")
    send_by_cron("up")
    check_all_arrived_once("install, and mail while the relay runs")
    assert "ops@example.net" in sh("relay queue list --state all", "relay")


def stop_and_start() -> None:
    sh("systemctl stop relay")
    send_by_php("down")
    send_by_cron("down")
    assert sh("mailq").count("waiting:") == 6 and sh("mailq", "ana").count("waiting:") == 1
    assert not sh("find /var/lib/relay ! -user relay")
    theirs = next(path for path in SPOOL.iterdir() if path.owner() == "www-data")
    for command in (f"cat {theirs}", f"echo >>{theirs}", f"rm -f {theirs}", f"mv {theirs} {SPOOL}/x"):
        sh(command, "ana", succeeds=False)
    sh("systemctl start relay")
    check_all_arrived_once("mail while the relay is stopped, which other users cannot touch")


def restart_under_load() -> None:
    loop = "for n in $(seq 60); do printf 'Subject: Load %s\\n\\nx\\n' $n | /usr/sbin/sendmail ana; done"
    expected.update({f"Load {number}": "x" for number in range(1, 61)})
    with subprocess.Popen(["runuser", "-u", "ana", "--", "sh", "-ec", loop], cwd="/") as load:
        while load.poll() is None:
            sh("systemctl reset-failed relay relay-spool; systemctl restart relay; sleep 1")
    assert load.returncode == 0
    check_all_arrived_once("mail while the relay is restarted over and over")


def fill_the_disk() -> None:
    sh(f"systemctl stop relay; mount -t tmpfs -o size=64k,mode=1777 none {SPOOL}")
    sh("printf 'Subject: Fits\\n\\nx\\n' | /usr/sbin/sendmail ana", "ana")
    expected["Fits"] = "x"
    sh(f"cat /dev/zero >{SPOOL}/filler", succeeds=False)
    assert "No space left" in sh("echo x | /usr/sbin/sendmail ana", "ana", succeeds=False)
    sh("systemctl start relay")
    until(lambda: [path.name for path in SPOOL.iterdir()] == ["filler"], "the full spool to be sent")
    until(lambda: "dead" in sh("systemctl show -p SubState relay-spool"), "the run to end")
    sh(f"umount {SPOOL}")
    check_all_arrived_once("a full spool refuses new mail and still empties")


def upgrade() -> None:
    settings = SETTINGS.read_text()
    sh("relay destinations pause example.net", "relay")
    send_by_php("queued")
    sh("systemctl stop relay")
    send_by_php("spooled")
    sh("dpkg -i /mnt/2.deb")
    assert is_active("relay") and SETTINGS.read_text() == settings
    sh("relay destinations resume example.net", "relay")
    check_all_arrived_once("upgrade, with mail in the queue and in the spool")


def remove() -> None:
    sh("systemctl stop sink; dpkg -r relay-mta")
    assert not (is_active("relay") or is_active("relay-spool.timer")) and SETTINGS.exists()
    assert not any(Path(path).exists() for path in ("/usr/lib/relay", "/usr/sbin/sendmail", "/usr/bin/mailq"))
    sh("dpkg -i /mnt/2.deb")
    assert is_active("relay")
    assert "/var/lib/relay is not empty" in sh("dpkg -P relay-mta")
    assert not (SETTINGS.parent.exists() or SPOOL.exists() or list(Path("/etc/systemd").rglob("relay*")))
    shutil.rmtree("/var/lib/relay")
    print("ok: remove, install again and purge")


def be_a_client() -> None:
    sh("RELAY_SENDMAIL_URL=smtp://127.0.0.1:2526 dpkg -i /mnt/1.deb; dpkg -i /mnt/2.deb; newaliases")
    assert not (is_active("relay") or SETTINGS.exists())
    send_by_php("client")
    send_by_cron("client")
    assert sh("mailq").count("waiting:") == 6
    start_sink()
    check_all_arrived_once("client only, with the timer sending the spool")


for chapter in (install, stop_and_start, restart_under_load, fill_the_disk, upgrade, remove, be_a_client):
    chapter()
