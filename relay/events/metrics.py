"""The metrics, for Prometheus. No label takes its values from mail, so the number of series is bounded."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Final

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.model import Stage
from relay.events.tally import Durations, RouteTally, Tally
from relay.events.webhooks import WebhookLag, Webhooks
from relay.intake.turned_away import TurnedAway
from relay.reports.counting import Counting
from relay.scheduler.health import about
from relay.scheduler.scheduler import Scheduler
from relay.store.database import StoreError
from relay.store.store import Store

CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE: Final = 5.0  # Prometheus gives a scrape ten seconds by default.
_PATIENCE_IN_A_FAULT: Final = 0.5
_PAUSE_SCOPES: Final = ("domain", "hosts", "site", "sender", "operator")
_NEVER_STALLED: Final = (Stage.LOCAL, Stage.RCPT, Stage.DATA)  # The whole envelope counts as "mail".


class Metrics(Collector):
    """Counts from the moment that it is made, and only what this relay does."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        scheduler: Scheduler,
        listeners_count: Callable[[], int],
        webhooks: Webhooks,
        turned_away: TurnedAway,
        counting: Counting,
    ) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._scheduler, self._turned_away = scheduler, turned_away
        self._listeners_count, self._webhooks = listeners_count, webhooks
        self._tally = Tally()
        self._store.writer.observers.append(self._tally.observe)
        self._counting, self._by_route = counting, RouteTally(settings, clock.now())
        counting.observers.append(self._by_route.observe)
        self._from_store: list[Metric] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def render(self) -> bytes:
        """While the store is away, the metrics that need it are left out."""
        store, now = self._store, self._clock.now()
        try:
            fault = await store.watch.fault()
            if not fault:
                await self._counting.try_to_catch_up()
            async with asyncio.timeout(_PATIENCE_IN_A_FAULT if fault else _PATIENCE):
                since = await store.waiting_since(now) if self._scheduler.backlog.total else None
                lags = await self._webhooks.lag()
        except StoreError:
            self._from_store = [_store_up(False)]
        except TimeoutError:  # An operator's search may be in the way.
            self._from_store = [_store_up(fault is None)]
        else:
            age = max(0.0, now - (since or now))
            self._from_store = [
                _store_up(fault is None),
                GaugeMetricFamily("relay_queue_oldest_seconds", "How long the oldest mail has waited.", age),
                *_webhook_metrics(lags),
            ]
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        return [*self._counted(), *self._levels(), *self._from_store]

    def _counted(self) -> Iterator[Metric]:
        tally = self._tally
        outcomes = CounterMetricFamily(
            "relay_recipients", "What happened to recipients.", labels=["outcome", "cause"]
        )
        for labels, count in tally.outcomes.items():
            outcomes.add_metric(labels, count)
        yield outcomes
        routed = CounterMetricFamily(
            "relay_routed", "The same, by the way that the mail left.", labels=["outcome", "route", "source"]
        )
        for way, count in self._by_route.counts().items():
            routed.add_metric(way, count)
        yield routed
        turned_away = CounterMetricFamily(
            "relay_turned_away", "Refusals of a client for who it is.", labels=["reason"]
        )
        for ground, count in self._turned_away.totals.items():
            turned_away.add_metric([ground], count)
        yield turned_away
        delivery = HistogramMetricFamily(
            "relay_delivery_seconds", "From acceptance, or the time to send, to delivery.", labels=["class"]
        )
        for name in sorted({*self._settings().classes, *tally.delivery}):
            _add_durations(delivery, [name], tally.delivery[name])
        yield delivery
        commits = HistogramMetricFamily("relay_commit_seconds", "To commit one batch of changes.", labels=[])
        _add_durations(commits, [], tally.commits)
        yield commits

    def _levels(self) -> Iterator[Metric]:
        scheduler, overview = self._scheduler, self._scheduler.overview
        yield GaugeMetricFamily("relay_queue_recipients", "Queued or held.", scheduler.backlog.total)
        connections = {"inbound": self._listeners_count(), "outbound": scheduler.crew.pool.open}
        yield _gauge("relay_connections", "Open SMTP connections.", "direction", connections)
        paused = Counter(dict.fromkeys(_PAUSE_SCOPES, 0))
        paused.update(str(about(block)["scope"]) for block in overview.own_blocks() if block.announced)
        paused["operator"] = sum(not override.rate for override in overview.own_overrides())
        yield _gauge("relay_destinations_paused", "Destinations that are down or paused.", "scope", paused)
        blocked = Counter({str(one.address): 0 for one in self._settings().sources} or {"default": 0})
        blocked.update(one.key.source or "default" for one in overview.own_blocks() if one.announced)
        yield _gauge(
            "relay_source_paused", "Destinations that are down for one of our addresses.", "source", blocked
        )
        stalled = Counter({stage.value: 0 for stage in Stage if stage not in _NEVER_STALLED})
        stalled.update(slow.stall.stage.value for slow in overview.slow_connections())
        yield _gauge(
            "relay_connections_stalled", "Outbound ones that have waited ten seconds.", "stage", stalled
        )
        only_to = self._settings().delivery.only_to is not None
        yield GaugeMetricFamily(
            "relay_only_to", "1 while delivery.only_to keeps other mail from being sent.", only_to
        )
        reserve = self._settings().limits.min_free_disk
        yield GaugeMetricFamily("relay_disk_reserve_bytes", "With less free, new mail is refused.", reserve)
        with suppress(OSError):
            free = shutil.disk_usage(self._store.folder.path).free
            yield GaugeMetricFamily("relay_disk_free_bytes", "Free space for the data folder.", free)


def _store_up(up: bool) -> Metric:
    return GaugeMetricFamily("relay_store_up", "1 unless the store cannot be read or written.", up)


def _webhook_metrics(lags: list[WebhookLag]) -> Iterator[Metric]:
    behind = {lag.url: lag.behind for lag in lags}
    yield _gauge("relay_webhook_lag_events", "Events that it has yet to be offered.", "url", behind)
    ages = {lag.url: lag.oldest_age for lag in lags}
    yield _gauge("relay_webhook_lag_seconds", "The age of the oldest such event.", "url", ages)
    up = {lag.url: not lag.error for lag in lags}
    yield _gauge("relay_webhook_up", "1 unless the last POST failed.", "url", up)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _add_durations(family: HistogramMetricFamily, labels: list[str], durations: Durations) -> None:
    bounds = [*map(floatToGoString, durations.bounds), "+Inf"]
    family.add_metric(labels, list(zip(bounds, accumulate(durations.counts), strict=True)), durations.seconds)
