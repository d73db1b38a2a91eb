"""One random machine that crosses quotas, reservations, unlike nodes, arrays, parts, bad nodes, failover and clocks."""

from contextlib import suppress
from random import Random

from batchbus import Refused
from batchbus.messages import events
from batchbus.model.job import Outcome
from batchbus_negotiator.dispatch import attempt_of
from tests.machine.checks import LICENCES, Checker, Limits
from tests.pipeline import Pipeline

NODES = {"a": "a:ncpus=4:mem=8gb", "b": "b:ncpus=4:mem=4gb", "c": "c:ncpus=2:mem=8gb", "d": "d:ncpus=8:mem=8gb"}
USERS = ("alice", "bob", "carol")


def site_file(limits, move_to, requeue_after):
    quota = '[[quotas]]\nname = "{0}"\nper = "{0}"\nrunning = {{ {1} = {2} }}\n'
    return (
        f'policy = "{limits.policy}"\n'
        f'[resources]\nlic = {{ type = "long", consumable = true, available = {LICENCES} }}\n'
        f'[reservations]\nusers = ["*"]\ngrace = 0\n{move_to}\n'
        + ("[nodes]\nrequeue_after = 50\n" if requeue_after else "")
        + quota.format("user", "ncpus", limits.user_cpus)
        + quota.format("site", "jobs", limits.site_jobs)
    )


class Machine:
    """Each seed leaves some kinds of step out, as faults hide from a mix that is always the same."""

    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.choose = self.random.choice
        self.heartbeats = []
        self.move_to = self.choose(["", 'move_to = "workq"'])
        self.with_licences = self.choose([False, True])
        limits = self.some_limits()
        self.requeue_after = self.random.random() < 0.3
        self.dead = set()
        self.site = Pipeline(site_file(limits, self.move_to, self.requeue_after), NODES.values())
        self.checker = Checker(self.site, limits)
        self.checker.requeue_after = self.requeue_after
        self.checker.watch_phases()
        optional = {
            self.reserve: 10,
            self.unreserve: 1,
            self.maintain: 1,
            self.command: 10,
            self.command_members: 8,
            self.mark_node: 3,
            self.reboot: 2,
            self.part_fails: 8,
            self.slow_nodes: 3,
            self.node_dies: 3,
            self.node_is_back: 3,
            self.remove_node: 1,
            self.old_heartbeat: 1,
            self.change_site: 2,
            self.fail_over: 3,
            self.step_clock: 3,
        }
        self.weights = {self.submit: 20, self.end: 12, self.time_passes: 12}
        self.weights |= {step: weight for step, weight in optional.items() if self.random.random() < 0.75}

    def run(self, steps):
        for number in range(steps):
            (step,) = self.random.choices(list(self.weights), list(self.weights.values()))
            try:
                step()
                self.site.watch()
                self.checker.check()
            except BaseException as error:
                error.add_note(f"in {step.__name__}: python -m tests.machine --seed {self.seed} --steps {number + 1}")
                raise

    def some_limits(self):
        return Limits(self.choose(["default", "easy", "fcfs"]), self.choose([6, 12, 3]), self.choose([20, 5]))

    def resources(self):
        select = f"{self.choose([1, 1, 1, 2, 3, 5])}:ncpus={self.choose([1, 1, 2, 3])}:mem={self.choose([0, 1, 2])}gb"
        if select.startswith("1:") and self.random.random() < 0.1:
            select += ":vmem=4096pb"
        place = self.choose(["free"] * 4 + ["scatter", "pack", "excl"])
        return f"select={select},place={place}" + (f",lic={self.choose([0, 0, 1, 2])}" if self.with_licences else "")

    def submit(self):
        state, user = self.site.state, self.choose(USERS)
        for _ in range(self.choose([1, 1, 4])):
            words = ["-l", f"{self.resources()},walltime={self.choose(['', 10, 10, 10, 50, 50, 50, 300])}"]
            arrays = [("-J", "1-3"), ("-J", "1-3000"), ("-J", "1-40:3,2-40:4%2")]
            words += self.choose([(), (), (), (), (), ("-p", "5"), ("-h",), ("-r", "n"), *arrays])
            if state.last_id and self.random.random() < 0.1:
                kind = self.choose(["after", "afterok", "afterany", "afternotok"])
                words += ["-W", f"depend={kind}:{self.random.randint(max(state.last_id - 5, 1), state.last_id)}"]
            if state.calendar.live and self.random.random() < 0.5:
                words += ["-q", f"R{self.choose(list(state.calendar.live))}"]
            later = {"start_after": int(self.site.now) + 30} if self.random.random() < 0.05 else {}
            with suppress(Refused):
                self.site.qsub(*words, user=user, **later)
            self.checker.check_starts()

    def end(self):
        if running := self.scripts():
            cause = self.choose(["exit", "exit", "stopped", "unknown"])
            self.site.end(*self.choose(running).key, status=self.choose([0, 0, 1]), cause=cause)

    def scripts(self):
        """The jobs whose script may be running, on a node that can say so."""
        running = self.site.state.running.values()
        alive = (job for job in running if job.run.first_node in set(job.run.live_nodes) - self.dead)
        return [job for job in alive if not job.run.held_back]

    def part_fails(self):
        name = self.choose(["a", "a", *NODES])
        cause = self.choose(["start_failed"] * 4 + ["turned_away", "not_started", "interrupted"])
        for job in list(self.site.state.nodes[name].jobs.values()) if name not in self.dead else ():
            if job.run and name in job.run.live_nodes:
                self.site.tell(name, job, Outcome(cause))
                self.checker.check_starts()

    def slow_nodes(self):
        self.site.slow = self.dead | set(self.random.sample(list(NODES), self.choose([0, 0, 1, 2])))
        self.site.round()

    def node_dies(self):
        self.dead.add(name := self.choose(list(NODES)))
        self.site.slow.add(name)
        for seconds in self.choose([[20], [20, 60, 1]]):
            self.site.advance(seconds, self.dead)
            self.checker.check_starts()

    def node_is_back(self):
        if self.dead:
            self.dead.remove(name := self.choose(sorted(self.dead)))
            self.site.slow.discard(name)
            late = [job for job in self.site.state.awaiting_on(name) if self.random.random() < 0.7]
            self.site.join(*self.site.nodes[name], results=[(attempt_of(job), Outcome("exit", 0)) for job in late])

    def remove_node(self):
        if self.dead:
            name = self.choose(sorted(self.dead))
            with suppress(Refused):
                self.site.round([events.MarkNodes(self.site.origin("root"), [name], remove=True)])

    def time_passes(self):
        silent = self.dead | ({self.choose(list(NODES))} if self.random.random() < 0.15 else set())
        self.site.advance(self.choose([1, 1, 5, 5, 20, 20, 60, 90000]), silent)
        # Keepers are mostly prompt, but not always.
        if self.random.random() < 0.8:
            self.site.end_all([job for job in self.scripts() if job.phase == "stopping"], Outcome("stopped"))
            self.checker.check_starts()
            self.site.end_all([job for job in self.scripts() if job.run.end <= self.site.now])

    def step_clock(self):
        up = {node.name for node in self.site.state.nodes.values() if node.up}
        self.site.advance(0, NODES.keys() - up)
        seconds = self.choose([-86400, -100, -10, 10, 100, 86400])
        self.site.step_clock(seconds)
        self.checker.clock_stepped(seconds)
        assert up == {node.name for node in self.site.state.nodes.values() if node.up}
        if seconds < 0:
            assert not [event for event in self.site.made if isinstance(event, events.Stopping | events.Unbooked)]

    def reserve(self):
        live = list(self.site.state.calendar.live)
        stages = [(self.resources(), self.random.randint(5, 80)) for _ in range(self.choose([1, 1, 2]))]
        fields = {
            "order": self.choose(["all", "any", "ordered", "no_gap"]),
            "prefer": self.choose(["earliest", "earliest", "latest", "spread"]),
            "arrival": self.choose([0, 0, 10, 40]),
            "deadline": self.random.randint(200, 400),
            "users": list(USERS),
        }
        if live and self.random.random() < 0.15:
            fields["id"] = f"R{self.choose(live)}"
        with suppress(Refused):
            self.site.reserve(*stages, **fields)

    def maintain(self):
        with suppress(Refused):
            self.site.reserve(("", 20), arrival=self.choose([5, 100]), maintenance=[self.choose(list(NODES))])

    def unreserve(self):
        if live := list(self.site.state.calendar.live):
            self.site.round([events.Unreserve(self.site.origin("root"), [self.choose(live)])])

    def command(self):
        if not self.site.state.jobs:
            return
        number = self.choose(list(self.site.state.jobs))
        action = self.choose(["delete", "delete", "hold", "release", "rerun", "alter", "move"])
        with suppress(Refused):
            if action == "alter":
                self.site.qalter(number, "-l", f"walltime={self.random.randint(1, 100)}", user="root")
            elif action == "move":
                queue = self.choose(["workq", *(f"R{live}" for live in self.site.state.calendar.live)])
                self.site.qalter(number, "-q", queue, user="root")
            else:
                self.site.control(action, number, "root", force=self.random.random() < 0.3)

    def command_members(self):
        if arrays := [job for job in self.site.state.jobs.values() if job.members]:
            array, first = self.choose(arrays), self.choose([1, 2, 3, 5, 20, 500])
            ranged = f"{first}-{self.choose([first + 10, 3000])}:{self.choose([1, 1, 2, 3, 7])}"
            members = self.choose([ranged, *array.members.running])
            with suppress(Refused):
                self.site.control(self.choose(["delete", "rerun"]), f"{array.id}[{members}]", "root")

    def mark_node(self):
        node, offline = self.choose(list(NODES)), self.random.random() < 0.4
        with suppress(Refused):
            self.site.round([events.MarkNodes(self.site.origin("root"), [node], offline)])

    def reboot(self):
        name = self.choose(list(NODES))
        self.dead.discard(name)
        self.heartbeats.append((name, self.site.join(NODES[name], f"journal {len(self.heartbeats)}", holding=[])))

    def old_heartbeat(self):
        if self.heartbeats:
            self.site.round(reports=[self.choose(self.heartbeats)])
            assert not [event for event in self.site.made if isinstance(event, events.Requeued | events.Ended)]

    def change_site(self):
        self.checker.limits = self.some_limits()
        self.site.apply(site_file(self.checker.limits, self.move_to, self.requeue_after))

    def fail_over(self):
        self.site.fail_over()
        self.site.roll_call(self.dead)
