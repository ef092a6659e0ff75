"""Finding the relay, logging in, and a relay that cannot take the mail."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from relay.cli.sendmail import handover
from relay.config.errors import SettingsError
from relay.config.sendmail import load_sendmail
from tests.clients.secured import PASSWORD, USER, password_hash, secured_settings
from tests.programs import require
from tests.sendmail.running import SCRIPTS, clean_environment, sendmail

LOGIN = f'ca_file = "ca.pem"\nusername = "{USER}"\n'


@pytest.fixture
def relay_settings(pki, tmp_path):
    shutil.copy(pki.ca_file, tmp_path / "ca.pem")
    return secured_settings(pki)


@pytest.mark.parametrize(("scheme", "listener"), [("smtp", 1), ("smtps", 2)])
def test_a_login_over_tls(relay, run, tmp_path, scheme, listener):
    relay.reload(users={USER: {"password_hash": password_hash("pässword")}})
    (tmp_path / "password").write_text("pässword\n", "utf-8")
    url = f"{scheme}://{relay.addresses[listener]}"
    assert run("a@x.test", url=url, settings=LOGIN + 'password_file = "password"').status == 0
    assert "with ESMTPSA" in relay.wait_for_mail().parsed["Received"]


@pytest.mark.parametrize(
    ("listener", "settings", "status", "said"),
    [
        (1, "", os.EX_NOPERM, "Relaying denied"),
        (1, LOGIN + 'password = "wrong"', os.EX_NOPERM, "the login was refused: 535"),
        (1, f'username = "{USER}"\npassword = "{PASSWORD}"', os.EX_UNAVAILABLE, "certificate verify failed"),
        (0, LOGIN + f'password = "{PASSWORD}"', os.EX_UNAVAILABLE, "does not offer STARTTLS"),
        (1, LOGIN + 'password_file = "absent"', os.EX_CONFIG, "absent: No such file"),
        (1, LOGIN, os.EX_CONFIG, "a login needs a username and a password"),
        (1, 'ca_file = "absent.pem"', os.EX_CONFIG, "absent.pem: No such file"),
        (1, 'pasword = "x"', os.EX_CONFIG, "usual.toml: pasword: there is no such setting; did you mean"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_trouble_with_the_login_is_named(relay, run, listener, settings, status, said):
    result = run("a@x.test", url=f"smtp://{relay.addresses[listener]}", settings=settings)
    assert result.status == status and said in result.err and PASSWORD not in result.err
    assert not relay.rows()


def test_a_relay_that_is_down_or_full_means_try_again(relay, run):
    relay.reload(limits={"min_free_disk": "999TB"})
    result = run("a@x.test")
    assert result.status == os.EX_UNAVAILABLE and "452 4.3.1" in result.err
    relay.stop()
    result = run("a@x.test", url=f"smtp://{USER}:{PASSWORD}@{relay.addresses[1]}")
    assert result[::2] == (
        69,
        f"sendmail: cannot use the relay at smtp://{relay.addresses[1]}: Connection refused\n",
    )


def test_it_can_wait_for_a_relay_that_restarts(relay, run, monkeypatch):
    relay.stop()
    monkeypatch.setattr(handover, "sleep", lambda _: relay.start())
    assert run("a@x.test", settings='wait = "1m"') == (0, "", "")
    relay.wait_for_mail("a@x.test")


def test_only_a_deferred_recipient_is_offered_again(relay, run, monkeypatch):
    server = relay.add_host("other.test")
    server.on("rcpt", "451 4.3.0 Later", None, to="b@x.test")
    monkeypatch.setattr(handover, "sleep", lambda _: None)
    assert run("a@x.test", "b@x.test", url=f"smtp://{server.address}", settings='wait = "1m"').status == 0
    assert server.delivered == ["a@x.test", "b@x.test"]


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("", "smtp://127.0.0.1:2525"),
        ('typo = 1\nlisteners = [{address = "0.0.0.0:25"}]', "smtp://127.0.0.1:25"),
        (
            'listeners = [{address = "[::]:587", trusted_networks = []}, {address = "[::]:25"}]',
            "smtp://[::1]:25",
        ),
        ('listeners = [{address = "127.0.0.1:465", tls = "implicit"}]', "smtps://127.0.0.1:465"),
    ],
)
def test_the_relays_own_settings_give_a_listener_that_trusts_this_machine(tmp_path, text, url):
    (tmp_path / "relay.toml").write_text(text)
    assert str(load_sendmail(tmp_path / "relay.toml", {}).url) == url


def test_the_order_in_which_the_relay_is_looked_for(tmp_path):
    def port(config=None, **environ):
        return load_sendmail(config, environ).url.endpoint.port

    config = tmp_path / "relay.toml"
    assert (port(), port(RELAY_LISTEN="0.0.0.0:1")) == (2525, 1)
    (tmp_path / "usual.toml").write_text('url = "smtp://a.test:2"')
    (tmp_path / "named.toml").write_text('url = "smtp://a.test:4"')
    with pytest.raises(SettingsError, match="cannot be read"):
        port(config)
    config.write_text('listeners = [{address = "127.0.0.1:3"}]')
    assert (port(), port(config), port(config, RELAY_SENDMAIL_CONFIG=str(tmp_path / "named.toml"))) == (
        2,
        3,
        4,
    )
    assert port(config, RELAY_SENDMAIL_URL="smtp://a.test:5") == 5
    with pytest.raises(SettingsError, match="none has a fixed port"):
        port(config, RELAY_LISTEN="127.0.0.1:0")


def test_a_user_who_may_not_read_the_relays_settings_does_without(tmp_path, monkeypatch):
    def denied(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "open", denied)  # A file's mode would not stop root.
    assert str(load_sendmail(tmp_path / "relay.toml", {}).url) == "smtp://127.0.0.1:2525"


def test_the_script_sends_without_importing_the_relay(relay):
    url = f"smtp://{relay.addresses[0]}"
    result = sendmail("a@x.test", python_options=["-X", "importtime"], RELAY_SENDMAIL_URL=url)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert result.returncode == 0 and "smtplib" in imported
    assert not imported & {"asyncio", "click", "rich", "argon2", "relay.config.settings"}
    relay.wait_for_mail("a@x.test")


def test_bp_and_mailq_list_the_queue(relay, tmp_path):
    relay.send("full@x.test")
    relay.settle()
    relay.stop()
    (tmp_path / "relay.toml").write_text(
        f'hostname = "relay.test"\ndata_dir = "{relay.app.settings.data_dir}"'
    )
    (tmp_path / "mailq").symlink_to(SCRIPTS / "relay-sendmail")
    environment = clean_environment(RELAY_CONFIG=str(tmp_path / "relay.toml"))
    for arguments in ([SCRIPTS / "relay", "sendmail", "-bp"], [tmp_path / "mailq"]):
        assert b"full@x.test" in subprocess.check_output(arguments, env=environment)


@pytest.mark.parametrize("given", [f'password = "{PASSWORD}\\n"', 'password_env = "THE_PASSWORD"'])
def test_a_line_break_after_the_password_is_not_part_of_it(relay, run, monkeypatch, given):
    monkeypatch.setenv("THE_PASSWORD", f"{PASSWORD}\r\n")
    assert run("a@x.test", url=f"smtp://{relay.addresses[1]}", settings=LOGIN + given).status == 0


def test_a_private_ca_without_key_usage_is_trusted(start_relay, run, tmp_path):
    def openssl(words):
        subprocess.run([require("openssl"), *words.split()], cwd=tmp_path, check=True, capture_output=True)

    new_key = "req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    openssl(f"{new_key} -x509 -subj /CN=ca -keyout ca.key -out plain.pem")
    openssl(f"{new_key} -subj /CN=relay -keyout key.pem -out request")
    openssl("x509 -req -in request -CA plain.pem -CAkey ca.key -set_serial 1 -extfile names -out leaf.pem")
    files = {"certificate": str(tmp_path / "leaf.pem"), "key": str(tmp_path / "key.pem")}
    url = f"smtp://{start_relay(listeners=[files | {'tls': 'starttls'}]).addresses[0]}"
    assert run("a@x.test", url=url, settings='ca_file = "plain.pem"') == (0, "", "")
