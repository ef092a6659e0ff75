import os
import sys
from typing import NamedTuple

import pytest

from relay.cli.sendmail.command import main
from relay.config import sendmail as client_settings


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def no_settings_of_this_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(client_settings, "USUAL_FILE", tmp_path / "usual.toml")
    for name in [name for name in os.environ if name.startswith("RELAY_") or name == "NAME"]:
        monkeypatch.delenv(name)


@pytest.fixture
def run(relay, tmp_path, monkeypatch, capsys):
    """Runs the command in this process. `settings` are the lines of its file, after the relay's URL."""

    def run(*arguments, stdin=b"Subject: x\n\nHello\n", url=None, settings=""):
        url = url or f"smtp://{relay.addresses[0]}"
        (tmp_path / "usual.toml").write_text(f'url = "{url}"\n{settings}', "utf-8")
        (tmp_path / "stdin").write_bytes(stdin)
        with open(tmp_path / "stdin") as file:
            monkeypatch.setattr(sys, "stdin", file)
            return Result(main(list(arguments), None), *capsys.readouterr())

    return run
