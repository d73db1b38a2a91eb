"""Joins other clusters' raw LML to ours, renaming what would clash."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.xmlreader import AttributesImpl

from batchbus import limits
from batchbus.lml.reading import Reader, read
from batchbus.lml.sheets import FOREIGN_JOBS, Rows, Sheet, plain
from batchbus.refusal import Code, Refused, quoted

MOST_BYTES = 128 * limits.MIB
MOST_OBJECTS = 500_000
MOST_FILES = 100
SCHEMA_TYPES = (
    *("system", "node", "job", "reservation", "class"),
    *("queue", "scheduler", "partition", "partmap", "smallpartition"),
)
_JOBS_OF_CLUSTER = 10**16
# The key that names an object of each type, and the keys elsewhere that hold such a name.
_NAMED_BY = {"node": "id", "job": "step", "reservation": "resid", "class": "name"}
_REFERS_TO = {"jobid": "job", "ArrayJobId": "job", "reservation": "reservation", "qos": "class"}
_HOST = re.compile(r"(?:(?<=\()|(?<![^,\s]))(?![0-9]+\))[^\s,()]+")
_DEPENDED_ON = re.compile(r"(?<=:)[0-9]+(?:_[0-9]+)?")


@dataclass
class _Object:
    id: str
    type: str
    name: str
    data: dict[str, str] = field(default_factory=dict)


class _File(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.objects: list[_Object] = []
        self._data: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._info: dict[str, str] = {}

    def element(self, path: list[str], attributes: AttributesImpl) -> None:
        if path == ["information", "info", "data"]:
            self._info.setdefault(attributes.get("key", ""), attributes.get("value", ""))
        elif path == ["information", "info"]:
            self._info = self._data[attributes.get("oid", "")]
        elif path == ["objects", "object"] and (oid := attributes.get("id", "")) != "empty":
            self.objects.append(
                _Object(oid, attributes.get("type", ""), attributes.get("name") or oid, self._data[oid])
            )
            if len(self.objects) > MOST_OBJECTS:
                raise Refused(Code.TOO_LARGE, f"it has too many objects, and the limit is {MOST_OBJECTS:,}")


@dataclass
class Cluster:
    path: Path  # Of its first file.
    objects: list[_Object]

    @property
    def name(self) -> str:
        systems = (item.data.get("hostname") or item.name for item in self.objects if item.type == "system")
        return re.sub(r"[^\w.-]", "_", next(systems, self.path.stem), flags=re.ASCII)[:64]


def read_clusters(paths: Sequence[str]) -> list[Cluster]:
    """LLview's adapter writes a file for each type, so files in one folder that complete each other are one cluster."""
    limits.check("--merge", len(paths), MOST_FILES, "files")
    clusters: list[Cluster] = []
    for path in paths:
        new = Cluster(Path(path).absolute(), read(path, MOST_BYTES, _File).objects)
        for item in new.objects:
            if item.type == "system" and "errormsg" in item.data:
                raise Refused(Code.BAD_VALUE, f"{path}: it reports a failure: {quoted(item.data['errormsg'])}")
        for cluster in reversed(clusters):
            if cluster.path.parent == new.path.parent and not _main_types(cluster) & _main_types(new):
                cluster.objects += new.objects
                break
        else:
            clusters.append(new)
    return clusters


def merge(ours: list[Sheet], clusters: list[Cluster], types: Iterable[str], move_all_jobs: bool = False) -> list[Sheet]:
    """Ours keep their names. A database outlasts a clash, so for one `move_all_jobs` gives ids that never change."""
    taken: defaultdict[str, set[str]] = defaultdict(set)
    ids, rows, wanted = {"empty"}, Rows(), set(types)
    for sheet in ours:
        ids.update(sheet.ids)
        taken[sheet.type].update(map(plain, sheet.names))
    for position, cluster in enumerate(clusters, 1):
        names = _Names(cluster.name, position, taken, move_all_jobs)
        for item in cluster.objects:
            if item.type in wanted:
                # A suffix, as LLview reads a meaning into how an id starts.
                oid = re.sub(r"^(?![A-Za-z_])|\W", "_", item.id, flags=re.ASCII)
                if oid in ids:
                    oid = _unused(f"{oid}_{len(ids)}", ids)
                ids.add(oid)
                # A document has one system.
                rows.add("partition" if item.type == "system" else item.type, oid, *names.renamed(item))
    return ours + rows.sheets()


class _Names:
    """What one cluster's nodes, jobs, reservations and classes are called in the whole."""

    def __init__(self, cluster: str, position: int, taken: defaultdict[str, set[str]], move_all_jobs: bool) -> None:
        self._cluster = cluster
        self._first_job = FOREIGN_JOBS + position * _JOBS_OF_CLUSTER
        self._taken = taken
        self._move_all_jobs = move_all_jobs
        self._given: dict[tuple[str, str], str] = {}

    def renamed(self, item: _Object) -> tuple[str, dict[str, str]]:
        name, data = item.name, {key: value for key, value in item.data.items() if value}
        for key in _REFERS_TO.keys() & data.keys():
            data[key] = self._name(_REFERS_TO[key], data[key])
        for key in data.keys() & {"nodelist", "vnodelist", "gpulist"}:
            if data[key] != "-":
                data[key] = _HOST.sub(self._renamer("node"), data[key])
        if "dependency" in data:
            data["dependency"] = _DEPENDED_ON.sub(self._renamer("job"), data["dependency"])
        if naming := _NAMED_BY.get(item.type):
            original = data.get(naming) or name
            name = data[naming] = self._name(item.type, original)
            if name != original:
                data.setdefault("originalid", original)
        data.setdefault("cluster", self._cluster)
        return name, data

    def _renamer(self, kind: str) -> Callable[[re.Match[str]], str]:
        return lambda match: self._name(kind, match[0])

    def _name(self, kind: str, name: str) -> str:
        if (kind, name) not in self._given:
            taken = self._taken[kind]
            if kind == "job":
                new = self._job(name, taken)
            else:
                new = _unused(f"{self._cluster}.{name}", taken) if name in taken else name
            taken.add(self._given.setdefault((kind, name), new))
        return self._given[kind, name]

    def _job(self, name: str, taken: set[str]) -> str:
        is_number = re.fullmatch(r"0|[1-9][0-9]{0,18}", name) and int(name) < FOREIGN_JOBS
        if is_number and name not in taken and not self._move_all_jobs:
            return name
        number = int(name) if is_number else int.from_bytes(hashlib.sha256(name.encode()).digest())
        while (new := str(self._first_job + number % _JOBS_OF_CLUSTER)) in taken:
            number += 1
        return new


def _main_types(cluster: Cluster) -> set[str]:
    return {item.type for item in cluster.objects} & {"system", "node", "job"}


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
