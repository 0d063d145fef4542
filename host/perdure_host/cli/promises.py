"""`perdure promise`."""

import click

from ..errors import Conflict
from .context import Context, host_command


@click.group()
def promise() -> None:
    """Complete the promises that agents wait for."""


@promise.command(context_settings={"ignore_unknown_options": True})
@click.argument("promise_id", metavar="ID")
@click.argument("value")
@host_command(writes=True)
async def complete(context: Context, promise_id: str, value: str) -> None:
    """Complete the promise ID with VALUE, a JSON or Python literal such as true or '"yes"'."""
    from perdure import codec

    from ..api.syntax import parse_value

    if not await context.admin.complete_promise(promise_id, codec.dumps(parse_value(value))):
        raise Conflict("the promise has a value already, and keeps it")
