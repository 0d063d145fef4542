"""`perdure limit`: rate and concurrency limits on the outgoing requests of all agents."""

import click

from .context import Context, as_json, host_command


@click.group()
def limit() -> None:
    """Limit agents' requests to a host."""


@limit.command("set")
@click.argument("host")
@click.option("--rate", metavar="N/PERIOD", help="The most requests in any period, such as 5/s or 100/15m.")
@click.option("--concurrency", type=int, help="The most requests in progress at once.")
@host_command(writes=True, creates_data=True)
async def set_limit(context: Context, host: str, rate: str | None, concurrency: int | None) -> None:
    """Set or replace the limit for HOST or HOST:PORT."""
    await context.admin.set_limit(host, rate, concurrency)


@limit.command("unset")
@click.argument("host")
@host_command(writes=True)
async def unset_limit(context: Context, host: str) -> None:
    """Remove the limit for HOST."""
    await context.admin.unset_limit(host)


@limit.command("list")
@as_json
@host_command(writes=False)
async def list_limits(context: Context, as_json: bool) -> None:
    """Show the limits."""
    limits = await context.admin.limits()
    if as_json:
        for info in limits:
            context.terminal.print_json(info)
    else:
        rows = [[info["host"], info["rate"] or "", str(info["concurrency"] or "")] for info in limits]
        context.terminal.print_table(["HOST", "RATE", "CONCURRENCY"], rows)
