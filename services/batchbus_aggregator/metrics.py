"""The cluster's metrics, for Prometheus. Replicas agree, except that each counts ends and waits from its start."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from batchbus import api
from batchbus.model.job import Job
from batchbus.service.health import COMMIT_BOUNDS
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.replicas import ReplicaSet
from batchbus_aggregator.views import node_counts

_WAIT_BOUNDS = (1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)
_STATES = {"Q": "queued", "H": "held", "W": "waiting", "R": "running", "E": "exiting"}
_RESOURCES = ("ncpus", "mem", "ngpus")


class Metrics(Collector):
    def __init__(self, model: ReadModel, replica_set: ReplicaSet, health: Callable[[], api.Health]) -> None:
        self._health = health
        self._model = model
        self._replica_set = replica_set
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._waits = [0] * (len(_WAIT_BOUNDS) + 1)
        self._waited = 0.0
        self._ended: Counter[str] = Counter()
        model.listeners.append(self._changed)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._jobs()
        yield from self._nodes()
        yield from self._services()
        yield from self._bus()
        yield from self._alerts()

    def _changed(self, job: Job) -> None:
        if job.outcome and not job.members:
            self._ended["succeeded" if job.outcome.succeeded else job.outcome.cause] += 1
        elif job.run and job.run.started == job.modified and not job.run.version:
            self._waits[bisect_left(_WAIT_BOUNDS, seconds := job.run.started - job.origin.time)] += 1
            self._waited += seconds

    def _jobs(self) -> Iterator[Metric]:
        state, now = self._model.state, time.time()
        queues = [name for name in state.catalog.queues if state.catalog.runs_jobs(name)]
        counts = Counter({(queue, letter): 0 for queue in queues for letter in _STATES})
        oldest = dict.fromkeys(queues, 0.0)
        for job in (*self._model.live_jobs(), *(job for job in state.running.values() if job.index >= 0)):
            # Each reservation has a queue, and each would be a new series.
            queue = "reservations" if job.request.reservation else job.request.queue
            if (letter := job.letter(now)) == "B":
                letter = "H" if job.holds else "Q"
            counts[queue, letter] += (waiting := len(job.members.waiting) if job.members else 1)
            if letter == "Q" and waiting:
                oldest[queue] = max(oldest.get(queue, 0), now - job.origin.time)
        jobs = GaugeMetricFamily("batchbus_jobs", "Live jobs, with arrays' members counted.", labels=["queue", "state"])
        for (queue, letter), count in counts.items():
            jobs.add_metric([queue, _STATES[letter]], count)
        longest = GaugeMetricFamily("batchbus_longest_wait_seconds", "Of the oldest queued job.", labels=["queue"])
        for queue, seconds in oldest.items():
            longest.add_metric([queue], seconds)
        ended = CounterMetricFamily("batchbus_jobs_ended", "Jobs that ended, by how.", labels=["cause"])
        for cause, count in ({"succeeded": 0} | self._ended).items():
            ended.add_metric([cause], count)
        waits = HistogramMetricFamily("batchbus_wait_seconds", "From submission to start.", labels=[])
        waits.add_metric([], _buckets(_WAIT_BOUNDS, self._waits), self._waited)
        yield from (jobs, longest, ended, waits)

    def _nodes(self) -> Iterator[Metric]:
        state = self._model.state
        nodes = GaugeMetricFamily("batchbus_nodes", "Known nodes.", labels=["state"])
        for name, count in node_counts(self._model).items():
            nodes.add_metric([name], count)
        capacity, used, share = (
            GaugeMetricFamily(f"batchbus_{name}", text, labels=["resource"])
            for name, text in (
                ("capacity", "What usable nodes have."),
                ("allocated", "What jobs hold of usable nodes."),
                ("utilisation", "Allocated over capacity."),
            )
        )
        for name in _RESOURCES:
            total, held = state.usable_capacity()[name], sum(node.used(name) for node in state.usable_nodes())
            for family, value in ((capacity, total), (used, held), (share, held / total if total else 0)):
                family.add_metric([name], value)
        yield from (nodes, capacity, used, share)

    def _services(self) -> Iterator[Metric]:
        labels = ["service", "replica", "host"]
        role = GaugeMetricFamily("batchbus_replica", "1 for each replica, with its role.", labels=[*labels, "role"])
        lag = GaugeMetricFamily("batchbus_lag_batches", "Stored batches that it has not acted on.", labels=labels)
        late = GaugeMetricFamily("batchbus_lag_seconds", "How long the oldest of those has waited.", labels=labels)
        commits = HistogramMetricFamily("batchbus_commit_seconds", "Until an append is on disk.", labels=labels)
        healthy = GaugeMetricFamily("batchbus_replica_healthy", "0 if it is silent or cannot work.", labels=labels)
        faults = CounterMetricFamily("batchbus_faults", "Bugs that it has contained.", labels=[*labels, "part"])
        for replica in self._replica_set.replicas():
            view, pulse = replica.view(), replica.pulse
            names = [view.service, view.replica, view.host]
            role.add_metric([*names, view.role], 1)
            healthy.add_metric(names, not (replica.silent or view.trouble))
            for part, count in view.faults.items():
                faults.add_metric([*names, part], count)
            if view.service != "gate":
                lag.add_metric(names, view.lag)
                late.add_metric(names, view.lag_seconds)
                commits.add_metric(names, _buckets(COMMIT_BOUNDS, pulse.commits), pulse.commit_seconds)
        yield from (role, healthy, faults, lag, late, commits)

    def _bus(self) -> Iterator[Metric]:
        health = self._health()
        servers = GaugeMetricFamily("batchbus_nats_servers", "By whether they answer.", labels=["state"])
        for state, up in (("up", True), ("down", False)):
            servers.add_metric([state], sum(server.up == up for server in health.servers))
        replicas = GaugeMetricFamily("batchbus_stream_replicas", "By whether they keep up.", labels=["stream", "state"])
        sizes = GaugeMetricFamily("batchbus_stream_bytes", "Of one replica.", labels=["stream"])
        for stream in health.streams:
            replicas.add_metric([stream.name, "current"], stream.current)
            replicas.add_metric([stream.name, "missing"], stream.replicas - stream.current)
            sizes.add_metric([stream.name], stream.bytes)
        free = GaugeMetricFamily("batchbus_store_free_bytes", "On the store's disk.", labels=["host"])
        total = GaugeMetricFamily("batchbus_store_disk_bytes", "The size of the store's disk.", labels=["host"])
        for disk in health.disks:
            free.add_metric([disk.host], disk.free)
            total.add_metric([disk.host], disk.total)
        yield from (servers, replicas, sizes, free, total)

    def _alerts(self) -> Iterator[Metric]:
        health = self._health()
        counts = Counter((alert.kind, alert.critical) for alert in health.alerts)
        alerts = GaugeMetricFamily("batchbus_alerts", "As batchbus status lists them.", labels=["kind", "severity"])
        for kind in get_args(api.AlertKind):
            alerts.add_metric([kind, "critical"], counts[kind, True])
            alerts.add_metric([kind, "warning"], counts[kind, False])
        yield alerts
        yield GaugeMetricFamily(
            "batchbus_clock_skew_seconds", "Of the clock furthest from the rest.", health.clock_skew
        )


def _buckets(bounds: tuple[float, ...], counts: list[int]) -> list[tuple[str, float]]:
    return list(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True))
