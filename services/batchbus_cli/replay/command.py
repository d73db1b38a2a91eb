"""The replay command."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import click
from msgspec.structs import replace

from batchbus.model.catalog import Catalog, Policy
from batchbus.refusal import Code, Refused
from batchbus_cli.output import json_option, report
from batchbus_cli.site import check_file

_PICTURES = (".png", ".svg", ".pdf")


@click.command()
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--cpus", type=click.IntRange(1, 1_000_000), required=True, help="The size of the machine.")
@click.option("--policy", "policies", type=click.Choice(get_args(Policy)), multiple=True, help="Beats the site's.")
@click.option("--site", "sites", metavar="FILE", multiple=True, help="Apply its policy, rules, rounding and quotas.")
@click.option("--plot", "picture", metavar="FILE", help="Draw waits and utilisation, as .png, .svg or .pdf.")
@json_option
def replay(
    trace: Path, cpus: int, policies: tuple[Policy, ...], sites: tuple[str, ...], picture: str | None, as_json: bool
) -> None:
    """Run a Standard Workload Format trace, plain or gzipped, through the real scheduler. Needs no cluster.

    Repeat --policy or --site to compare them side by side.
    """
    from batchbus_cli.replay.figures import plot, summary
    from batchbus_cli.replay.simulation import simulate
    from batchbus_cli.replay.trace import read_trace

    if picture and (Path(picture).suffix.lower() not in _PICTURES or not Path(picture).parent.is_dir()):
        raise click.BadParameter(
            f"name a file in a folder that exists, ending in {', '.join(_PICTURES)}", param_hint="--plot"
        )
    if picture and not find_spec("matplotlib"):
        raise Refused(Code.UNAVAILABLE, "--plot needs matplotlib", "pip install matplotlib")
    catalogs = {
        " ".join(filter(None, (name, policy))): replace(catalog, policy=policy)
        for name, catalog in ({name: check_file(name) for name in sites} or {"": Catalog()}).items()
        for policy in policies or (catalog.policy,)
    }
    workload = read_trace(trace, cpus)
    size = len(workload.arrivals) * len(catalogs)
    with click.progressbar(length=size, file=sys.stderr, hidden=not sys.stderr.isatty(), update_min_steps=200) as bar:
        results = {label: simulate(workload.arrivals, cpus, catalog, bar.update) for label, catalog in catalogs.items()}
    figures: dict[str, dict[str, Any]] = {
        label: {"policy": catalogs[label].policy, "dropped": workload.dropped} | summary(result, cpus)
        for label, result in results.items()
    }
    report(as_json, figures if len(figures) > 1 else next(iter(figures.values())), _table(figures))
    if picture:
        plot(results, cpus, picture)


def _table(figures: dict[str, dict[str, Any]]) -> str:
    def shown(value: object) -> str:
        return "-" if value is None else f"{value:,.0f}" if isinstance(value, int) else f"{value:,.2f}"

    names = dict.fromkeys(name for column in figures.values() for name in column if name != "policy")
    width = max(16, *map(len, figures))
    rows = [("", *figures), *((name, *(shown(column.get(name)) for column in figures.values())) for name in names)]
    return "\n".join(f"{name:22}" + "".join(f" {cell:>{width}}" for cell in cells) for name, *cells in rows)
