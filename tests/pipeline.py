"""The simulator, with the other services' cores around it and all that is stored put through its encoding."""

import itertools
from collections import Counter, defaultdict, deque
from functools import cache

import msgspec

from batchbus import api
from batchbus.bus.snapshots import Snapshot
from batchbus.faults import reraise
from batchbus.ids import parse_id
from batchbus.lml.markup import document
from batchbus.messages import events
from batchbus.messages.node_protocol import Orders, Report
from batchbus.model.index_set import IndexSet
from batchbus.model.job import Origin, Outcome
from batchbus.model.life_cycle import Phase
from batchbus.model.timeline import Timeline
from batchbus.pbs.options import fields_of, parse_options
from batchbus.site.compiler import compile_site
from batchbus.state.image import StateImage
from batchbus.state.ownership import job_to_change
from batchbus.state.quota_usage import Quotas
from batchbus_agent.declaration import declare
from batchbus_aggregator.archive import Archive
from batchbus_aggregator.explaining import explain
from batchbus_aggregator.lml.jobs import JobRows
from batchbus_aggregator.lml.raw import snapshot
from batchbus_aggregator.pages import job_page, reservation_page
from batchbus_aggregator.read_model import ReadModel
from batchbus_aggregator.views import JobViews
from batchbus_cli.replay.simulator import Simulator
from batchbus_negotiator.core import Negotiator, Spoiled
from batchbus_negotiator.dispatch import attempt_of
from batchbus_planner.planning import plan_command
from batchbus_planner.proposer import Proposer
from batchbus_planner.repair_monitor import RepairMonitor
from batchbus_router.admission import Admission
from batchbus_router.alteration import admit_change
from batchbus_router.reserving import admit_reservation, answer
from batchbus_router.routing import Routing

_declared = cache(declare)


class Pipeline(Simulator):
    """`state` is an aggregator's, folded from the negotiator's events as they would be stored."""

    def __init__(self, site="", nodes=("n1:ncpus=8:mem=64gb",), archive=None, contain=False):
        """Unless it is to `contain` them, as the services do, a fault fails the test."""
        self.faults = []
        self._on_fault = (lambda part, cost, error: self.faults.append((part, cost))) if contain else reraise
        super().__init__(1_800_000_000.0, self._on_fault)
        self.model = ReadModel(archive or Archive(), self.now, on_fault=self._on_fault)
        self.model.services = {"planner": True, "negotiator": True}
        self.state = self.model.state
        self.log = []
        self.orders = []
        self.nodes = {}
        self._repair_monitor = RepairMonitor(self.state, self._on_fault)
        self.proposer, self.proposes = Proposer(self.state, self._on_fault), True
        self._keys = itertools.count()
        self.apply(site)
        for node in nodes:
            self.join(node)

    def round(self, commands=(), reports=(), check_silence=False):
        planned = [plan_command(command, self.state.catalog, self._on_fault) for command in commands]
        self.orders = []
        made = self.run(_stored(planned, events.Command), reports, check_silence)
        while self.proposes and (wanted := self.proposer.due()):
            made += self.run(_stored([self.proposer.answer(wanted, self.now)], events.Command))
        self._after(made)

    def _after(self, made):
        self.model.now = self.now
        check_invariants(self.state)
        self.made = made
        for event in made:
            if isinstance(event, events.Verdict) and event.refusals:
                raise event.refusals[0].refused()

    def decide(self, *inputs):
        while True:
            try:
                return super().decide(*inputs)
            except Spoiled:
                self.negotiator.load(self._stored_state())

    def _stored_state(self):
        return Snapshot(state_image=msgspec.msgpack.encode(StateImage.of(self.state))).state()

    def store(self, made):
        stored = _stored(made, events.Decision)
        self.model.apply(stored, self.now, self.model.position + 1)
        self.model.archive.flush()
        self.log += [(self.now, event) for event in stored]
        self.negotiator.position = self.model.position
        sent = self.negotiator.dispatch.take(self.model.position)
        self.orders += [(node, msgspec.msgpack.decode(data, type=Orders)) for node, data in sent]

    def fail_over(self):
        restored = self._stored_state()
        assert _contents(restored) == _contents(self.state) == _contents(self.state.fork())
        self.negotiator = Negotiator(restored, self.instant, self.model.position, self._on_fault)
        self.round()

    def origin(self, user):
        return Origin(user, str(next(self._keys)), self.now, user == "root", "login1", "/work")

    def apply(self, site, condor_config=None):
        self.round([events.ApplySite(self.origin("root"), compile_site(site, condor_config))])
        self.routing = Routing(self.state.catalog)

    def heartbeat_of(self, text, incarnation, holding=None):
        return self.heartbeat(*_declared(text), incarnation, holding)

    def join(self, text, incarnation="journal boot", holding=None, **fields):
        name = _declared(text)[0]
        heartbeat = msgspec.structs.replace(self.heartbeat_of(text, incarnation, holding), **fields)
        self.nodes[name], self.orders = (text, incarnation), []
        self._after(self.send_heartbeats([(name, heartbeat)]))
        return msgspec.structs.replace(heartbeat, answer=self._challenges.get(name, ""))

    def roll_call(self, silent=()):
        """The nodes answer all at once."""
        heartbeats = [(name, self.heartbeat_of(*node)) for name, node in self.nodes.items() if name not in silent]
        self._after(self.send_heartbeats(heartbeats))

    def advance(self, seconds, silent=()):
        self.now += seconds
        for name, (text, incarnation) in self.nodes.items():
            if name not in silent:
                self.join(text, incarnation)
        self.round(check_silence=True)
        self.watch()

    def step_clock(self, seconds):
        """A jump that has lasted, so that the services have accepted it."""
        self.now += seconds
        self.stepped += seconds
        self.round(check_silence=True)

    def watch(self):
        if repair := self._repair_monitor.check(self.now):
            self.round([repair])

    def reservation_command(self, *stages, user="root", **fields):
        """A stage is (select, seconds), and times are seconds from now."""
        fields |= {edge: int(self.now) + fields[edge] for edge in ("arrival", "deadline") if edge in fields}
        fields.setdefault(
            "stages",
            [{"resources": fields_of([("l", text)])["resources"] if text else {}, "duration": d} for text, d in stages],
        )
        return admit_reservation(self.routing, self.state, self.origin(user), msgspec.convert(fields, api.Reserve))

    def reserve(self, *stages, **fields):
        self.round([self.reservation_command(*stages, **fields)])
        (verdict,) = (event for event in self.made if isinstance(event, events.Verdict))
        return answer(
            self.state, verdict.reservation, verdict.denial or self.state.calendar.live.get(verdict.reservation)
        )

    def reservation(self, name):
        page = reservation_page(self.model, api.ReservationQuery(ids=[name]))
        return msgspec.json.decode(msgspec.json.encode(page), type=api.ReservationPage).reservations[0]

    def admission(self, jobs, origin, environment=None):
        submit = api.Submit(jobs=jobs, environment=environment or {})
        return Admission(self.routing, self.state, origin, submit, self.state.last_id)

    def submit(self, jobs, user="alice"):
        origin, first = self.origin(user), self.state.last_id + 1
        bundle, notes = self.admission(jobs, origin).bundle()
        self.notes = [note.message for note in notes]
        self.round([events.Submitted(origin, first, bundle, self.state.catalog.version)])
        return list(range(first, first + len(jobs)))

    def qsub(self, *words, user="alice", script="true", **fields):
        job = msgspec.convert(parse_options(list(words))[0] | {"script": script} | fields, api.JobRequest)
        return self.submit([job], user)[0]

    def qalter(self, number, *words, user="alice"):
        origin, changes = self.origin(user), msgspec.convert(parse_options(list(words))[0], api.Options)
        job = job_to_change(self.state, number, origin)
        self.round([admit_change(self.routing, self.state, origin, job, changes, [])])

    def control(self, action, job_id, user="alice", **fields):
        number, members = parse_id(str(job_id), self.state.catalog.name)
        target = events.Target(number, members and [(part.start, part.stop, part.step) for part in members])
        self.round([events.Control(self.origin(user), action, [target], **({"holds": "u"} | fields))])

    def end(self, number, index=-1, status=0, cause="exit"):
        self.end_all([self.state.running[number, index]], Outcome(cause, status))

    def end_all(self, jobs, outcome=None):
        self.round(reports=self.results(jobs, outcome or Outcome("exit", 0)))

    def end_everywhere(self, jobs):
        """All of their parts in one round."""
        results = ((node, [(attempt_of(job), Outcome("exit", 0))]) for job in jobs for node in job.run.live_nodes)
        self.round(reports=[(node, Report(self.incarnations[node], result)) for node, result in results])

    def tell(self, node, job, outcome):
        """The result of one part."""
        self.round(reports=[(node, Report(self.incarnations[node], [(attempt_of(job), outcome)]))])

    def page(self, user="alice", **query):
        page = job_page(self.model, api.JobQuery(**query), JobViews(self.model, user))
        return msgspec.json.decode(msgspec.json.encode(page), type=api.JobPage)

    def job(self, job_id):
        return self.page(ids=[str(job_id)], finished=True, full=True).jobs[0]

    def explain(self, job_id):
        explanation, steps = explain(self.model, str(job_id))
        deque(steps, 0)
        return explanation

    def lml(self):
        return "".join(document(snapshot(self.model, JobRows()).sheets()))

    def totals(self, number):
        return self.job(number).detail.resources

    def where(self, number):
        return [slot.node for slot in self.job(number).detail.slots for _ in range(slot.count)]

    @property
    def running(self):
        return [number if index < 0 else (number, index) for number, index in sorted(self.state.running)]


def _stored(items, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(items), type=list[kind])


def _contents(value):
    """All that an object holds, down to plain values, without caches, zeros or callbacks."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, map(_contents, value)))
    if isinstance(value, list | tuple):
        return list(map(_contents, value))
    if isinstance(value, IndexSet):
        return list(value) if len(value) < 10_000 else len(value)
    if isinstance(value, Quotas):
        value = {key: account.used for key, account in value._accounts.items()}
    elif isinstance(value, msgspec.Struct | Timeline):
        value = {name: getattr(value, name) for name in getattr(value, "__struct_fields__", None) or value.__slots__}
    elif hasattr(value, "__dict__") and not isinstance(value, dict):
        value = vars(value)
    if not isinstance(value, dict):
        return value
    skipped = ("timeline", "on_change", "_folds", "_blobs", "_requests", "_usable", "_usable_capacity", "dependents")
    skipped += ("node_index", "on_correction", "avoiding")
    return {repr(_contents(k)): kept for k, v in value.items() if k not in skipped and (kept := _contents(v))}


def check_parts(state, job):
    run, phases = job.run, {part.phase for part in job.run.parts.values()}
    assert list(run.parts) == list(dict.fromkeys(slot.node for slot in run.slots))
    assert {name for name in run.parts if job.key in state.nodes[name].jobs} == set(run.live_nodes) != set()
    assert job.phase not in (Phase.WAITING, Phase.ENDED)
    assert (job.phase is Phase.SETUP) <= (Phase.SETUP in phases)
    assert (job.phase is Phase.RUNNING) <= (Phase.SETUP not in phases and not run.held_back)
    assert (job.phase in (Phase.STOPPING, Phase.CLEANUP)) == bool(run.stop or run.setback or run.result)
    assert (job.phase is Phase.CLEANUP) == (run.result is not None)


def check_invariants(state):
    """Worked out afresh from the running jobs."""
    used = defaultdict(Counter)
    for job in state.running.values():
        assert sum(slot.count for slot in job.run.slots) == job.request.totals["nodect"]
        check_parts(state, job)
        for slot in job.run.live_slots:
            needs = job.request.chunks[slot.chunk].needs
            used[slot.node].update({name: amount * slot.count for name, amount in needs.items()})
            assert not job.request.exclusive or len(state.nodes[slot.node].jobs) == 1
    for name, node in state.nodes.items():
        for resource in node.free.keys() | used[name].keys():
            assert node.used(resource) == used[name][resource] <= node.capacity.get(resource, 0)
