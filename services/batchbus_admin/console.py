"""Tells the person at the terminal, on standard error."""

import click

from batchbus.refusal import printable


def note(text: str) -> None:
    click.echo(f"batchbus: {printable(text)}", err=True)
