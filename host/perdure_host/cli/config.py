"""`perdure config`: the values that agents read with `config(name, default)`."""

import click

from .context import Context, host_command


@click.group()
def config() -> None:
    """Set the configuration that agents read."""


@config.command("set")
@click.argument("name")
@click.argument("value")
@host_command(writes=True, creates_data=True)
async def set_value(context: Context, name: str, value: str) -> None:
    """Set NAME to VALUE, effective from each agent's next read."""
    await context.admin.set_config(name, value)


@config.command()
@click.argument("name")
@host_command(writes=True)
async def unset(context: Context, name: str) -> None:
    """Remove NAME."""
    await context.admin.set_config(name, None)
