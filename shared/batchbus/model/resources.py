"""What a resource is, and the table of those that every site has."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from batchbus import limits, units
from batchbus.refusal import Code, Refused, did_you_mean, has_control, quoted
from batchbus.units import Value

Type = Literal["long", "float", "size", "duration", "boolean", "string", "string_array"]


class Traits(NamedTuple):
    parse: Callable[[str], Value]
    format: Callable[[int], str] = str  # For a type that is held as an integer.
    amount: bool = False  # It can be added up and bounded.
    whole: bool = False
    stock: bool = False  # A job can use it up.


TYPES: dict[Type, Traits] = {
    "long": Traits(units.parse_integer, amount=True, whole=True, stock=True),
    "float": Traits(units.parse_float, amount=True),
    "size": Traits(units.parse_size, units.format_size, amount=True, whole=True, stock=True),
    "duration": Traits(units.parse_duration, units.format_duration, amount=True, whole=True),
    "boolean": Traits(units.parse_boolean),
    "string": Traits(str),
    "string_array": Traits(lambda text: [item.strip() for item in text.split(",")]),
}


class Resource(Struct, frozen=True, omit_defaults=True):
    name: str
    type: Type
    scope: Literal["job", "chunk"] = "job"
    settable_by: Literal["users", "managers", "rules"] = "users"
    summed: bool = False  # Its chunks' amounts add up to a total for the job.
    consumable: bool = False  # A running job uses it up: on its nodes, or from `available` for a job-wide one.
    alterable: bool = False  # It may change while the job runs.
    to_node: bool = False  # PBS hands it to the node that runs the job.
    signed: bool = False
    available: int = 0

    def parse(self, text: str) -> Value:
        try:
            value = TYPES[self.type].parse(text)
            if has_control(text):
                raise Refused(Code.BAD_VALUE, f"{quoted(text)} holds a control character")
            if isinstance(value, int) and value < 0 and not self.signed:
                raise Refused(Code.BAD_VALUE, f"{text} is negative", "use 0 or more")
            if self.type == "size" and self.name != "file" and text[-1].isdigit():
                _check_not_tiny(text)
        except Refused as refused:
            raise Refused(refused.code, f"{self.name}: {refused.cause}", refused.fix).concerning(self.name) from None
        return value

    def format(self, value: Value) -> str:
        if isinstance(value, int):
            return TYPES[self.type].format(value)
        return ",".join(value) if isinstance(value, list) else str(value)


def _check_not_tiny(text: str) -> None:
    size = units.parse_size(text)
    if 0 < size < limits.MIB:
        unit = "gb" if size < 512 else "mb"
        raise Refused(Code.BAD_VALUE, f"{text} has no unit, so it means {size} bytes", f"did you mean {text}{unit}?")


def find(resources: Mapping[str, Resource], name: str) -> Resource:
    resource = resources.get(name.lower())
    if resource is None:
        fix = did_you_mean(name.lower(), resources) or "a manager can define it in the site file"
        raise Refused(Code.UNKNOWN_RESOURCE, f"there is no resource {quoted(name)}", fix).concerning(name.lower())
    return resource


def format_value(resources: Mapping[str, Resource], name: str, value: Value) -> str:
    """A job can outlive the definition of one of its resources."""
    return (resources.get(name) or Resource(name, "string")).format(value)


def resource_list(resources: Mapping[str, Resource], amounts: Mapping[str, Value]) -> dict[str, str | int]:
    """As PBS's JSON has them: counts as numbers, and all else as text."""
    return {
        name: value if type(value) is int and text.lstrip("-").isdecimal() else text
        for name, value in sorted(amounts.items())
        for text in (format_value(resources, name, value),)
    }


def _built_in(type_: Type, flags: str, names: str) -> dict[str, Resource]:
    has = set(flags.split())
    return {
        name: Resource(
            name,
            type_,
            scope="chunk" if "chunk" in has else "job",
            settable_by="managers" if "managers" in has else "users",
            summed="summed" in has or "consumable" in has,
            consumable="consumable" in has,
            alterable="alterable" in has,
            to_node="node" in has,
            signed="signed" in has,
        )
        for name in names.split()
    }


# OpenPBS's resources and ngpus. Its table's last row, "|unknown|", stands for any other name: we refuse those.
_TABLE: tuple[tuple[Type, str, str], ...] = (
    ("long", "chunk consumable node", "ncpus ngpus naccelerators"),
    ("size", "chunk consumable node", "mem vmem hbmem accelerator_memory"),
    ("long", "chunk summed", "mpiprocs"),
    ("long", "chunk", "ompthreads"),
    ("long", "chunk managers", "nchunk"),
    ("boolean", "chunk node", "accelerator"),
    ("string", "chunk node", "arch accelerator_model"),
    ("string", "chunk", "host vnode"),
    ("string_array", "chunk", "vntype aoe eoe accelerator_group"),
    ("duration", "alterable node", "walltime cput"),
    ("duration", "alterable", "min_walltime max_walltime"),
    ("duration", "alterable managers", "soft_walltime"),
    ("duration", "node", "pcput"),
    ("size", "node", "file pmem pvmem"),
    ("long", "node signed", "nice"),
    ("long", "node", "ssinodes pcap_node pcap_accelerator"),
    ("long", "node summed", "hpm"),
    ("long", "managers summed", "nodect"),
    ("long", "managers", "cpupercent start_time"),
    ("float", "managers", "energy"),
    ("string", "", "select nodes software"),
    ("string", "node", "place site pstate pgov"),
    ("string", "managers", "exec_vnode"),
    ("string", "managers node", "nodemask pe_mask partition"),
    ("string_array", "", "resc preempt_targets"),
)
BUILT_IN = {name: resource for row in _TABLE for name, resource in _built_in(*row).items()}
