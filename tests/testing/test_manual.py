"""The examples in docs/testing.md, run as they are written."""

import json
import os
import re
import smtplib
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.programs import require

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@contextmanager
def running(command, folder):
    process = subprocess.Popen(
        ["sh", "-c", f"exec env {command}"], cwd=folder, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_python_examples_pass(tmp_path):
    code = "\n".join(examples("python")).replace("relay.port)", 'relay.port, "app.test")')  # No DNS.
    (tmp_path / "test_examples.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=auto"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert f" {code.count('def test_')} passed" in output, output


def test_the_sink_follows_its_script_and_stores_the_mail(tmp_path):
    (tmp_path / "script.toml").write_text(examples("toml")[0])
    with running(examples("sh")[0].replace(":2526", ":0"), tmp_path) as sink:
        port = int(re.search(r"127\.0\.0\.1:(\d+)", sink.stderr.readline())[1])
        with smtplib.SMTP("127.0.0.1", port, "app.test") as client:
            refused = client.sendmail("app@example.com", ["ana@example.net", "bo@example.org"], "Hi")
    assert refused == {"ana@example.net": (451, b"4.7.1 Try later")}
    assert [b"Delivered-To: bo@" in path.read_bytes() for path in (tmp_path / "mail").iterdir()] == [True]


@pytest.mark.timeout(60)
def test_a_suite_drives_the_dev_relay(tmp_path):
    require("curl")
    start, requests = examples("sh")[1:]
    with running(start, tmp_path) as process:
        while not (tmp_path / "ready.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        ready = json.loads((tmp_path / "ready.json").read_text())
        with smtplib.SMTP(ready["smtp_host"], ready["smtp_port"], "app.test") as client:
            client.login("any", "thing")
            client.sendmail("app@example.com", "ana@example.net", "Subject: Hi\r\n\r\nhttps://app.test/7")
        variables = ENVIRONMENT | {"URL": ready["url"], "TOKEN": ready["token"], "no_proxy": "*"}
        read, advance, reset = requests.splitlines()
        answers = [
            json.loads(subprocess.check_output(line, shell=True, env=variables))
            for line in (read, advance, reset, read.replace("10s", "0s"))
        ]
    assert [(mail["subject"], mail["links"]) for mail in answers[0]["messages"]] == [
        ("Hi", ["https://app.test/7"])
    ]
    assert answers[3] == {"messages": []}
    assert (tmp_path / "relay-data-dev").is_dir() and not (tmp_path / "ready.json").exists()
    subprocess.run([require("git"), "init", "--quiet"], cwd=tmp_path, check=True)
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)
