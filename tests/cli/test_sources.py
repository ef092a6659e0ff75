"""`relay sources`."""

import re

import pytest

OLD, NEW = "127.0.5.1", "127.0.5.2"
SOURCES = [{"address": OLD, "weight": 3}, {"address": NEW, "warm_up": True}]


def test_an_address_is_listed_paused_limited_and_resumed(start_relay, cli):
    data_dir = str(cli.config.parent / "data")
    cli.configure(data_dir=data_dir, sources=SOURCES)
    relay = start_relay(data_dir=data_dir, sources=SOURCES, mx=True)
    relay.add_mx("one.test")
    assert f"Paused all mail from {OLD} until it is resumed" in cli("sources", "pause", OLD).stdout
    assert f"Limited mail from {OLD} to 5/s" in cli("sources", "limit", OLD, "--rate", "5/s").stdout
    relay.send([f"u{n}@one.test" for n in range(60)])
    relay.settle()
    listed = " ".join(cli("sources", "list").stdout.split())
    assert "Paused by an operator." in listed and f"{NEW} mx:mx.one.test 1 of 30 50 of 50" in listed
    assert f"{NEW} is warming up" in " ".join(cli("status").stdout.split())
    resumed = cli("sources", "resume", OLD, "--only", "paused").stdout
    assert f"an operator's pause of all mail from {OLD}" in resumed and "still on it" in resumed
    relay.stop()
    (found,) = cli.rows("sources", "list", NEW)
    assert [site["used"] for site in found["sources"][0]["sites"]] == [50]


@pytest.mark.parametrize(("group", "name"), [("sources", OLD), ("destinations", "example.net")])
def test_one_restraint_is_resumed_by_the_id_that_is_listed(cli, group, name):
    cli.configure(data_dir=str(cli.config.parent / "data"), sources=SOURCES)
    cli(group, "pause", name)
    cli(group, "pause", name, "--class", "bulk")
    first, second = re.findall(r"\[(\w+)\]", cli(group, "list").stdout)
    assert "This ended an operator's pause" in cli(group, "resume", name, "--id", first).stdout
    assert re.findall(r"\[(\w+)\]", cli(group, "list").stdout) == [second]
