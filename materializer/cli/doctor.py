"""`doctor`: whether a deployment is safe to run on."""

import click

COMMANDS: list[click.Command] = []
