"""The Compose files and the Kubernetes manifests, as far as they can be checked without an engine."""

import importlib
import re
import shutil
import subprocess

import pytest

from relay.config.load import load_settings
from tests.config.loading import ROOT
from tests.programs import require, unavailable
from tests.sendmail.running import clean_environment

CONFIG = ROOT / "config"
IMAGE = dict(re.findall(r"(RELAY_\w+)=(\S+)", (CONFIG / "Containerfile").read_text()))
SECRETS = {"RELAY__STORE__URL": "postgresql://relay@db.test/relay", "RELAY__HTTP__TOKEN": "t" * 32}


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        unavailable(f'{name} is not installed: pip install -e ".[manifests]"')


@pytest.mark.parametrize("name", ["single", "cluster"])
def test_a_manifest_is_valid_and_agrees_with_the_relay(name):
    kubernetes_validate, yaml = library("kubernetes_validate"), library("yaml")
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
    """Docker's plugin, or else the program of its own that Debian 12 has. Neither needs an engine here."""
    plugin = ["docker", "compose"]
    if shutil.which("docker") and subprocess.run([*plugin, "version"], capture_output=True).returncode == 0:
        return plugin
    return [require("docker-compose")]


@pytest.mark.parametrize("name", ["compose.yaml", "compose.cluster.yaml"])
def test_a_compose_file_is_valid_and_trusts_only_its_own_network(compose, name):
    environment = clean_environment(DATABASE_PASSWORD="p", ADMIN_TOKEN="t" * 32)
    command = [*compose, "--file", CONFIG / name, "config"]
    model = library("yaml").safe_load(subprocess.check_output(command, env=environment))
    service = model["services"]["relay"]
    settings = load_settings(None, IMAGE | service["environment"])
    (subnet,) = [one["subnet"] for one in model["networks"]["mail"]["ipam"]["config"]]
    assert settings.listeners[0].trusted_networks.written() == [subnet, "127.0.0.1/32"]
    assert "mail" in service["networks"] and "ports" not in service
    (volume,) = service["volumes"]
    if isinstance(volume, dict):  # Compose 1 prints the short form, and later ones the long form.
        volume = ":".join(volume[key] for key in ("source", "target") if key in volume)
    source, _, target = volume.removesuffix(":rw").rpartition(":")
    assert target == str(settings.data_dir) and bool(source) != bool(settings.store.url)
