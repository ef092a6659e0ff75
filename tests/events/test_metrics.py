import json
import re
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from relay.core.model import Action, Options
from relay.events.metrics import Metrics
from relay.intake.turned_away import TurnedAway
from relay.scheduler.overrides import Override
from relay.store.database import StoreError
from tests.events.parts import FULL, START, TAKEN, UNKNOWN
from tests.programs import require

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "config" / "alerts.yml"


@pytest.fixture
def metrics(queue):
    return Metrics(
        queue.parts.settings,
        queue.clock,
        queue.store,
        queue.scheduler,
        lambda: 3,
        queue.webhooks,
        TurnedAway(),
        queue.parts.counting,
    )


async def samples(metrics):
    """By name and then the labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families((await metrics.render()).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def outcomes(found):
    return {key[:0:-1]: value for key, value in found.items() if key[0] == "relay_recipients_total" and value}


async def test_outcomes_are_counted_by_cause_in_series_that_exist_from_the_start(queue, metrics):
    before = await samples(metrics)
    ana, bo, cy = await queue.accept("ana@example.net", "bo@example.net", "cy@example.net")
    for row, outcome in ((ana, FULL), (ana, TAKEN), (bo, UNKNOWN)):
        await queue.attempt(row, outcome)
    await queue.scheduler.act(Action.CANCEL, [cy.id])
    await queue.happen("bounced", cause="bad_mailbox")
    after = await samples(metrics)

    assert outcomes(before) == {}
    assert after.keys() == before.keys()
    assert outcomes(after) == {
        ("accepted", "none"): 3,
        ("delivered", "none"): 1,
        ("deferred", "mailbox_full"): 1,
        ("failed", "bad_mailbox"): 1,
        ("cancelled", "none"): 1,
        ("bounced", "bad_mailbox"): 1,
    }


async def test_a_duplicate_and_an_operators_retry_are_no_outcome(queue, metrics):
    (row,) = await queue.accept(key="k")
    await queue.accept(key="k")
    await queue.attempt(row, FULL)
    for action in ("retry", "hold", "release"):
        assert (await queue.scheduler.act(Action(action), [row.id])).changed
    assert outcomes(await samples(metrics)) == {("accepted", "none"): 1, ("deferred", "mailbox_full"): 1}


async def test_the_time_to_deliver_starts_when_mail_may_go(queue, metrics):
    rows = [*await queue.accept(), *await queue.accept(options=Options(send_at=START + 18))]
    queue.clock.advance(20)
    for row in rows:
        await queue.attempt(row, TAKEN)
    found = await samples(metrics)
    bounds = ("1.0", "2.5", "10.0", "30.0", "+Inf")
    assert [found["relay_delivery_seconds_bucket", "urgent", bound] for bound in bounds] == [0, 1, 1, 2, 2]
    assert found["relay_delivery_seconds_sum", "urgent"] == 22
    assert found["relay_commit_seconds_count",] == 4


async def test_levels(receiver, queue, metrics):
    receiver.status = 500
    queue.reload(webhooks=[receiver.hook()])
    await queue.webhooks.settled()
    await queue.accept("ana@example.net", "bo@example.net")
    await queue.scheduler.controls.set_override(Override("example.net"))
    await queue.webhooks.settled()
    queue.clock.advance(30)
    found, url = await samples(metrics), f"{receiver.origin}/..."
    wanted = {
        ("relay_queue_recipients",): 2,
        ("relay_queue_oldest_seconds",): 30,
        ("relay_connections", "inbound"): 3,
        ("relay_connections", "outbound"): 0,
        ("relay_destinations_paused", "operator"): 1,
        ("relay_destinations_paused", "site"): 0,
        ("relay_webhook_lag_events", url): 3,
        ("relay_webhook_lag_seconds", url): 30,
        ("relay_webhook_up", url): 0,
        ("relay_store_up",): 1,
    }
    assert {key: found[key] for key in wanted} == wanted
    assert found["relay_disk_free_bytes",] > 0


async def test_a_store_that_is_away_is_a_metric_and_no_error(queue, metrics, monkeypatch):
    def away(*_):
        raise StoreError("away")

    await queue.accept()
    monkeypatch.setattr("relay.store.store.Store.waiting_since", away)
    found = await samples(metrics)
    assert (found["relay_store_up",], found["relay_queue_recipients",]) == (0, 1)


async def test_routes_and_sources_are_labels_only_if_the_settings_name_them(queue, metrics):
    routes = [{"name": "pool", "mx": True, "classes": ["bulk"]}, {"name": "ses", "hosts": ["ses.test"]}]
    queue.reload(routes=routes, sources=[{"address": "127.0.0.2"}])
    queue.clock.advance(-3600)
    await queue.happen("bounced")  # From before the start.
    queue.clock.advance(3600)
    ways = [("route:ses", "127.0.0.2"), ("mx:a.test", ""), ("mx:b.test", "127.0.0.9"), ("route:gone", "")]
    for site, source in ways:
        (row,) = await queue.accept()
        row.site = site
        await queue.attempt(row, replace(TAKEN, source=source))
    routed = {key[1:]: value for key, value in (await samples(metrics)).items() if "routed" in key[0]}
    assert routed["complained", "ses", "127.0.0.2"] == 0
    assert "pool" not in {route for _, route, _ in routed}  # Its mail is by MX, so it would always read 0.
    assert {key: value for key, value in routed.items() if value} == {
        ("delivered", "ses", "127.0.0.2"): 1,
        ("delivered", "none", "default"): 2,
        ("delivered", "other", "default"): 1,
    }


@pytest.mark.parametrize(
    ("alert", "outcome", "each_hour", "fires"),
    [
        ("RelayBounceRateHigh", "bounced", 490, False),
        ("RelayBounceRateHigh", "bounced", 510, True),
        ("RelayComplaintRateHigh", "complained", 9, False),
        ("RelayComplaintRateHigh", "complained", 11, True),
    ],
)
def test_the_rate_alerts_fire_at_the_providers_limits(tmp_path, alert, outcome, each_hour, fires):
    series = [
        {"series": f'relay_routed_total{{outcome="{name}",route="ses"}}', "values": f"0+{count / 60}x120"}
        for name, count in (("delivered", 10_000), (outcome, each_hour))
    ]
    firing = {
        "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing",route="ses"}}) or vector(0)',
        "eval_time": "2h",
        "exp_samples": [{"labels": "{}", "value": int(fires)}],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    subprocess.run([require("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)


async def test_the_alert_rules_and_the_manual_name_what_exists(receiver, queue, metrics):
    queue.reload(webhooks=[receiver.hook()])
    found = await samples(metrics)
    names, values = {key[0] for key in found}, {(key[0], value) for key in found for value in key[1:]}

    rules = ALERTS.read_text()
    assert set(re.findall(r"\brelay_\w+", rules)) <= names
    selected = re.findall(r'\b(relay_\w+)\{\w+=~?"([^"]+)"', rules)
    assert selected
    assert {(name, value) for name, either in selected for value in either.split("|")} <= values

    families = {re.sub("_(bucket|count|sum)$", "", name) for name in names if name.startswith("relay_")}
    assert (
        set(re.findall(r"^\| `(relay_\w+)", (ROOT / "docs" / "monitoring.md").read_text(), re.M)) == families
    )


async def test_prometheus_takes_the_rules_and_the_metrics(metrics):
    promtool = require("promtool")
    subprocess.run([promtool, "check", "rules", ALERTS], check=True)
    subprocess.run([promtool, "check", "metrics"], input=await metrics.render(), check=True)
