import re

import tomli_w

from tests.cli.conftest import cli  # noqa: F401
from tests.config.loading import ROOT
from tests.programs import require
from tests.setups.playing import examples
from tests.setups.test_readme import shell
from tests.users.parts import KEY, OTHER_KEY, Operator

MANUAL = (ROOT / "docs" / "customers.md").read_text()


def test_the_manual_leads_to_a_first_signed_message(start_relay, tmp_path):
    require("curl")
    require("openssl")
    prepare, make, verify, send = re.findall(r"(?ms)^```sh\n(.*?)^```", MANUAL.split("\n## ")[1])
    shell(prepare.replace("relay --config relay.toml run", ""), tmp_path)
    (tmp_path / "relay.toml").write_text(examples("customers.md", "A first customer")[0])
    admin = Operator(relay := start_relay(data_dir="relay-data", store={"key_file": "store.key"}))
    zone = shell(f"export RELAY_CONFIG=relay.toml\n{make}\necho $TOKEN > token", tmp_path)
    for name, strings in re.findall(r"(?m)^(\S+)\. IN TXT (.*)", zone):
        relay.names.add(name, "TXT", strings)
        admin.keys[name] = "".join(re.findall('"(.*?)"', strings))
    rest = f"export RELAY_CONFIG=relay.toml no_proxy=127.0.0.1 TOKEN=$(cat token)\n{verify}{send}"
    assert "queue_id" in shell(rest.replace("http://127.0.0.1:2580", relay.url), tmp_path)
    assert admin.signers(relay.wait_for_mail("ana@example.net"))[0].endswith("._domainkey.shop.example")


def test_the_manuals_settings_load(cli, tmp_path):  # noqa: F811
    cli("dkim-key", "mail.example.com", "--selector", "s1", "--out", tmp_path / "s1.pem")
    for example in examples("customers.md"):
        cli.config.write_text(example)
        cli("check-config")


def test_every_request_has_a_command_that_works_without_a_relay(cli, tmp_path):  # noqa: F811
    cli.configure(store={"key": KEY})
    cli("users", "set", "a", "--rate", "5/h,9/d", "--suspend-at", "bounces=0.1", "--classes", "bulk")
    [user] = cli.rows("users", "set", "a", "--classes", "", "--sender-domains", "a.test")
    assert (user["rate"], user["classes"], user["suspend_at"]) == (["5/h", "9/d"], [], {"bounces": 0.1})
    [token] = cli.rows("users", "tokens", "add", "a", "--label", "web")
    assert cli("users", "webhook", "set", "a", "https://a.test/hook").stdout.startswith("whsec_")
    cli("users", "suspend", "a", "--reason", "Unpaid")
    shown = cli("users", "show", "a").stdout
    assert all(text in shown for text in ("Unpaid", "5/h (0 used)", token["id"], "https://a.test/..."))
    assert "suspended" in cli("users", "list", "--suspended").stdout
    assert "The user a is suspended" in cli("status").stdout
    cli("users", "resume", "a")
    cli("users", "tokens", "remove", "a", token["id"])
    cli("users", "webhook", "remove", "a")
    assert "IN TXT" in cli("domains", "set", "shop.test", "--user", "a").stdout
    assert cli("domains", "rotate", "shop.test").stdout == cli("domains", "show", "shop.test").stdout
    cli.configure(store={"key": OTHER_KEY})
    assert "store.key does not decrypt" in cli("status").stdout
    assert cli.rows("store", "rekey", input=KEY) == [{"changed": 1, "unreadable": 0}]
    assert "not verified" in cli("domains", "list").stdout
    cli("domains", "remove", "shop.test")
    assert "Removed a" in cli("users", "remove", "a").stdout
    last = cli.rows("audit")[0]
    assert last["operation"] == "users.remove" and last["via"].startswith("command")
    assert "users.suspend" in cli("audit", "suspend").stdout


def test_check_config_fails_on_a_key_that_a_relay_would_start_without(cli):  # noqa: F811
    cli.config.write_text(tomli_w.dumps({"dkim": [{"domain": "a.test", "selector": "s", "key": "missing"}]}))
    assert "dkim[0].key" in cli("check-config", status=2).output


def test_check_config_tells_of_a_name_that_is_no_user_in_the_file(cli):  # noqa: F811
    cli.configure(
        users={"shop": {"token": "t" * 32}},
        routes=[{"name": "own", "hosts": ["own.test"], "users": ["SHOP", "shpo", "s*"]}],
        rules=[{"users": ["blog"], "class": "bulk"}],
        webhooks=[{"url": "https://a.test/", "users": ["Shop"]}],
    )
    route, rule, webhook = cli("check-config", "--quiet").stderr.splitlines()
    assert "routes[0].users: 'shpo'" in route and "did you mean 'shop'?" in route
    assert "rules[0].users: 'blog'" in rule and "webhooks[0].users: 'Shop'" in webhook
