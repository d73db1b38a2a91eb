"""Judges a fault test, from what the clients were told and from the marks that the jobs themselves wrote."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

# A job's last mark comes just before its end, so a node that dies in between rightly runs it again.
_LAST_MOMENT_SECONDS = 1.0
# A second node may have died this long before the script started, and nobody have known yet.
_UNNOTICED_SECONDS = 30


@dataclass
class Limits:
    node_cpus: int
    reserved_cpus: int
    quotas: dict[str, tuple[str, int]]  # For each user, jobs or ncpus, and how many.


class Record:
    """`notes` has the marks in the order of their one file, the clients' lines, and the reboots of nodes."""

    def __init__(self, notes, limits):
        self.limits = limits
        self.notes = notes
        self.attempts = {mark["attempt"]: mark for mark in self.of("started")}
        self.instants = [[self.attempts[attempt] for attempt in mark["alive"]] for mark in self.of("saw")]
        self._deleted = {note["job"] for note in self.of("deleting")}
        self._reboots = self.of("rebooted")
        self._hosts = {(mark["nodes"][0], mark["host"]) for mark in self.attempts.values()}
        self._next_start, latest = {}, {}  # By attempt: when the next of its job started.
        for mark in self.attempts.values():
            self._next_start[latest.get(mark["job"])] = mark["time"]
            latest[mark["job"]] = mark["attempt"]

    def of(self, event):
        return [note for note in self.notes if note["event"] == event]

    def violations(self):
        checks = (self._ids, self._endings, self._overlaps, self._repeats, self._excesses)
        return sorted({violation for check in checks for violation in check()})

    def peaks(self):
        """For each limit, the most that was in use at one instant, and the most that may be."""
        peaks = {}
        for alive in self.instants:
            used = Counter()
            for mark in alive:
                for limit, amount in self._charges(mark):
                    used[limit] += amount
            for (name, most), amount in used.items():
                peaks[name] = max(peaks.get(name, (0, most)), (amount, most))
        return dict(sorted(peaks.items()))

    def _charges(self, mark):
        """A second node has no process, so it is rightly freed while the script of a job that is to stop lives on."""
        stopped = mark["job"] in self._deleted or self._lost_a_second_node(mark)
        nodes, each = mark["nodes"][:1] if stopped else mark["nodes"], mark["ncpus"] // len(mark["nodes"])
        for node in nodes:
            yield (f"node {node}", self.limits.node_cpus), each
        if _is_reserved(mark):
            yield (f"reservation {mark['queue']}", self.limits.reserved_cpus), each * len(nodes)
        else:
            unit, most = self.limits.quotas[mark["user"]]
            yield (f"quota of {mark['user']}", most), each * len(nodes) if unit == "ncpus" else 1

    def _lost_a_second_node(self, mark):
        since, until = mark["time"] - _UNNOTICED_SECONDS, self._next_start.get(mark["attempt"], -math.inf)
        deaths = (reboot for reboot in self._reboots if since <= reboot["to"] and reboot["from"] <= until)
        return any((node, death["host"]) in self._hosts for death in deaths for node in mark["nodes"][1:])

    def _ids(self):
        keys, jobs = defaultdict(set), defaultdict(set)
        for note in (*self.of("acknowledged"), *self.of("started"), *self.of("listed")):
            keys[note["job"]].add(note["key"])
            jobs[note["key"]].add(note["job"])
        yield from (f"id given twice: {job} to {sorted(found)}" for job, found in keys.items() if len(found) > 1)
        yield from (f"admitted twice: {key} as {sorted(found)}" for key, found in jobs.items() if len(found) > 1)

    def _endings(self):
        listed = {note["job"]: note for note in self.of("listed")}
        finished = {self.attempts[mark["attempt"]]["job"] for mark in self.of("finished")}
        yield from (f"lost: {note['job']}" for note in self.of("acknowledged") if note["job"] not in listed)
        yield from (f"lost for a time: {note['job']}: {note['cause']}" for note in self.of("refused"))
        for job, note in listed.items():
            if note["state"] != "F":
                yield f"never ended: {job}: {note['comment']}"
            elif job not in self._deleted and (job not in finished or note["status"] != 0):
                yield f"ended without running to its end: {job}: {note['comment']}"

    def _overlaps(self):
        for alive in self.instants:
            counts = Counter(mark["job"] for mark in alive)
            yield from (f"two attempts alive at once: {job}" for job, count in counts.items() if count > 1)

    def _repeats(self):
        done = set()
        for note in self.notes:
            if note["event"] == "started" and note["job"] in done:
                yield f"started again after it had finished: {note['job']}"
            elif note["event"] == "finished":
                attempt = self.attempts[note["attempt"]]
                deaths = (reboot for reboot in self._reboots if reboot["host"] == attempt["host"])
                died = any(death["from"] - _LAST_MOMENT_SECONDS <= note["time"] <= death["to"] for death in deaths)
                if not (died or self._lost_a_second_node(attempt)):
                    done.add(attempt["job"])

    def _excesses(self):
        return (
            f"above the limit: {name}, {used} of {most}" for name, (used, most) in self.peaks().items() if used > most
        )


def _is_reserved(mark):
    return mark["queue"].startswith("R")
