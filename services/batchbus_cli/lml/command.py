"""batchbus lml"""

import click

from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, report


@click.command()
@json_option
def lml(as_json: bool) -> None:
    """Print the cluster's nodes and jobs as raw LML."""
    gate = Gate()
    pages = [gate.ask("lml", {})]
    while pages[-1]["next"]:
        pages.append(gate.ask(pages[-1]["verb"], pages[-1]["next"]))
    text = "".join(page["text"] for page in pages)
    if as_json:
        report(True, {"lml": text}, "")
    else:
        click.echo(text.encode(), nl=False)
