"""Any run of submits, ends, cancels, node losses and site changes, against checks written apart from the code."""

from collections import Counter
from contextlib import suppress
from random import Random

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from batchbus import Refused, events
from batchbus.jobs import NO_LIMIT
from tests.pipeline import Pipeline

NODES = {"a": "a:ncpus=4:mem=8gb", "b": "b:ncpus=4:mem=4gb", "c": "c:ncpus=2:mem=8gb"}
USERS = ("alice", "bob", "carol")
SITES = st.tuples(st.sampled_from(["default", "easy", "fcfs"]), st.sampled_from([6, 12, 3]), st.sampled_from([20, 5]))


def site_file(policy, user_cpus, site_jobs):
    quota = '[[quotas]]\nname = "{0}"\nper = "{0}"\nrunning = {{ {1} = {2} }}\n'
    return f'policy = "{policy}"\n' + quota.format("user", "ncpus", user_cpus) + quota.format("site", "jobs", site_jobs)


class Cluster(RuleBasedStateMachine):
    @initialize(limits=SITES, seed=st.integers(0, 10**6))
    def start(self, limits, seed):
        self.limits, self.heartbeats = limits, []
        self.site = Pipeline(site_file(*limits), NODES.values())
        self.seen = len(self.site.log)
        for offset in range(4):
            self.submit(seed + offset)

    @rule(seed=st.integers(0, 10**6))
    def submit(self, seed):
        """Hypothesis favours small and equal values, which would seldom fill the nodes, so it only picks the seed."""
        choose = Random(seed).choice
        for _ in range(4):
            select = f"{choose([1, 1, 2, 3, 5])}:ncpus={choose([1, 1, 2])}:mem={choose([0, 1, 2])}gb"
            place = choose(["free"] * 5 + ["scatter", "pack", "excl"])
            resources = f"select={select},place={place},walltime={choose(['', 10, 10, 50, 50, 300, 300])}"
            more = choose([(), (), (), ("-J", "1-3"), ("-p", "5"), ("-h",)])
            self.site.qsub("-l", resources, *more, user=choose(USERS))
            self.check_all()

    def check_all(self):
        self.no_start_is_above_a_quota()
        self.no_job_waits_that_could_start_without_delaying_the_hold()

    @precondition(lambda self: self.site.state.running)
    @rule(which=st.integers(0, 99), cause=st.sampled_from(["exit", "stopped"]))
    def end(self, which, cause):
        self.site.end(*self.pick(self.site.state.running, which), cause=cause)

    @precondition(lambda self: self.site.state.jobs)
    @rule(which=st.integers(0, 99), action=st.sampled_from(["delete", "hold", "release", "rerun", "alter"]))
    def command(self, which, action):
        number = self.pick(self.site.state.jobs, which)
        with suppress(Refused):
            if action == "alter":
                self.site.qalter(number, "-l", f"walltime={which + 1}", user="root")
            else:
                self.site.control(action, number, "root")

    @rule(seconds=st.sampled_from([1, 20, 90000]), silent=st.sets(st.sampled_from(sorted(NODES)), max_size=1))
    def time_passes(self, seconds, silent):
        self.site.advance(seconds, silent)

    @rule(name=st.sampled_from(sorted(NODES)))
    def reboot(self, name):
        self.heartbeats.append((name, self.site.join(NODES[name], f"journal {len(self.heartbeats)}", holding=[])))

    @precondition(lambda self: self.heartbeats)
    @rule(which=st.integers(0, 99))
    def an_old_heartbeat_arrives(self, which):
        self.site.round(reports=[self.heartbeats[which % len(self.heartbeats)]])
        assert not [event for event in self.site.made if isinstance(event, events.Requeued | events.Ended)]

    @rule(limits=SITES)
    def change_site(self, limits):
        self.limits = limits
        self.site.apply(site_file(*limits))

    @rule()
    def fail_over(self):
        self.site.fail_over()
        self.site.advance(0)

    @staticmethod
    def pick(keys, which):
        return sorted(keys)[which % len(keys)]

    def charged(self, job):
        whole = sum(self.site.state.nodes[name].capacity["ncpus"] for name in {slot.node for slot in job.run.slots})
        return whole if job.request.exclusive else job.request.usage["ncpus"]

    def quota_room(self, user):
        running = self.site.state.running.values()
        cpus = sum(self.charged(job) for job in running if job.origin.user == user)
        return self.limits[1] - cpus, self.limits[2] - len(running)

    @invariant()
    def no_start_is_above_a_quota(self):
        """That no node is overcommitted is checked by the pipeline, after every round."""
        for _, event in self.site.log[self.seen :]:
            if isinstance(event, events.Started) and (job := self.site.state.running.get((event.job, event.index))):
                assert min(self.quota_room(job.origin.user)) >= 0
        self.seen = len(self.site.log)

    @invariant()
    def waiting_jobs_are_counted(self):
        waiting = Counter()
        for job in self.waiting():
            waiting[job.origin.user] += len(job.members.waiting) if job.members else 1
        assert [self.site.state.shares.users[user].waiting for user in USERS] == [waiting[user] for user in USERS]

    def waiting(self):
        return [job for job in self.site.state.jobs.values() if (job.members.waiting if job.members else not job.run)]

    def eligible(self, job):
        cpus, jobs = self.quota_room(job.origin.user)
        return not job.holds and job.request.usage["ncpus"] <= cpus and jobs >= 1

    def room(self, node, request, moment, hold=None):
        """How many of the request's chunks the node could take at that moment."""
        state = self.site.state
        present = [
            (job.request, job.run.slots) for job in state.running.values() if moment is None or job.run.end > moment
        ]
        present += [(state.jobs[hold.job].request, hold.slots)] if hold else []
        here = [(other, slot.count) for other, slots in present for slot in slots if slot.node == node.name]
        if not node.up or any(other.place.exclusive or request.exclusive for other, _ in here):
            return 0
        free = {n: node.capacity[n] - sum(o.chunks[0].needs[n] * count for o, count in here) for n in ("ncpus", "mem")}
        return min(free[name] // need for name, need in request.chunks[0].needs.items() if need)

    @invariant()
    def no_job_waits_that_could_start_without_delaying_the_hold(self):
        state, hold = self.site.state, self.site.state.hold
        if hold:
            held = state.jobs[hold.job]
            assert self.eligible(held)
            for name, count in ((slot.node, slot.count) for slot in hold.slots):
                assert self.room(state.nodes[name], held.request, hold.start) >= count
        if hold and self.limits[0] == "fcfs":
            return
        for job in filter(self.eligible, self.waiting()):
            request = job.request
            # What whole nodes cost depends on which they are, so here the worst is supposed.
            if request.exclusive and min(4 * request.chunks[0].count, 10) > self.quota_room(job.origin.user)[0]:
                continue
            rooms = [self.room(node, request, None) for node in state.nodes.values()]
            if hold and job.id != hold.job and self.site.now + (request.walltime or 2 * NO_LIMIT) > hold.start:
                rooms = map(min, rooms, (self.room(node, request, hold.start, hold) for node in state.nodes.values()))
            combine = {"pack": max, "scatter": lambda rooms: sum(room > 0 for room in rooms)}.get(
                request.place.arrangement, sum
            )
            assert combine(rooms) < request.chunks[0].count
            assert "about to start" not in self.site.job(job.id).comment


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=50, stateful_step_count=40, phases=[Phase.generate])
