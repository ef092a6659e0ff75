"""The Compose files and the Kubernetes manifests, as far as they can be checked without an engine."""

import json
import re
import shutil
import subprocess

import pytest

from relay.config.load import load_settings
from tests.config.loading import ROOT
from tests.sendmail.running import clean_environment

CONFIG = ROOT / "config"
IMAGE = dict(re.findall(r"(RELAY_\w+)=(\S+)", (CONFIG / "Containerfile").read_text()))
SECRETS = {"RELAY__STORE__URL": "postgresql://relay@db.test/relay", "RELAY__HTTP__TOKEN": "t" * 32}


@pytest.mark.parametrize("name", ["single", "cluster"])
def test_a_manifest_is_valid_and_agrees_with_the_relay(name):
    kubernetes_validate, yaml = map(pytest.importorskip, ["kubernetes_validate", "yaml"])
    resources = list(yaml.safe_load_all((CONFIG / "kubernetes" / f"{name}.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    pod = resources[-1]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {one["name"]: one.get("value") or SECRETS[one["name"]] for one in container["env"]}
    settings = load_settings(None, IMAGE | variables | {"RELAY_PORT": "tcp://10.0.0.1:25"})
    (listener,) = settings.listeners
    ports = {one["name"]: one["containerPort"] for one in container["ports"]}
    assert ports == {"smtp": listener.address.endpoint.port, "http": settings.http.address.endpoint.port}
    assert all(network.is_loopback for network in listener.trusted_networks.networks)
    assert str(settings.data_dir.parent) in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert bool(settings.store.url) != ("volumeClaimTemplates" in resources[-1]["spec"])
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + settings.stop_timeout


@pytest.fixture(scope="module")
def compose():
    """Debian 12 has only Compose 1, which cannot print JSON."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            usage = subprocess.run([*command, "config", "--help"], capture_output=True, text=True).stdout
            if "--format" in usage:
                return command
    pytest.skip("needs Compose 2")


@pytest.mark.parametrize("name", ["compose.yaml", "compose.cluster.yaml"])
def test_a_compose_file_is_valid_and_trusts_only_its_own_network(compose, name):
    environment = clean_environment(DATABASE_PASSWORD="p", ADMIN_TOKEN="t" * 32)
    command = [*compose, "--file", CONFIG / name, "config", "--format", "json"]
    model = json.loads(subprocess.check_output(command, env=environment))
    service = model["services"]["relay"]
    settings = load_settings(None, IMAGE | service["environment"])
    (subnet,) = [one["subnet"] for one in model["networks"]["mail"]["ipam"]["config"]]
    assert settings.listeners[0].trusted_networks.written() == [subnet, "127.0.0.1/32"]
    assert "mail" in service["networks"] and "ports" not in service
    (volume,) = service["volumes"]
    assert volume["target"] == str(settings.data_dir) and ("source" in volume) != bool(settings.store.url)
