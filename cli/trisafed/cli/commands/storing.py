"""Commands that check, copy and put back a state folder."""

import typer

app = typer.Typer()
