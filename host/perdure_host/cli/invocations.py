"""`perdure invocation`."""

import sys
from typing import TYPE_CHECKING

import click

from .context import Context, as_json, host_command
from .terminal import format_json

if TYPE_CHECKING:
    from ..api.models import InvocationSummary

_PAGE_SIZE = 1000


@click.group()
def invocation() -> None:
    """Search the invocations of all agents."""


def _format_row(summary: InvocationSummary) -> list[str]:
    error = summary.get("error")
    outcome = f"{error['type'] or error['code']}: {error['message'][:200]}" if error else "ok"
    return [summary["time"][:19] + "Z", summary["agent"], summary["method"], outcome]


@invocation.command("list")
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--since", metavar="TIME", help="A duration such as 24h, or an ISO 8601 time.")
@click.option("--type", "agent_type", metavar="T", help="Only those of agents of this type.")
@click.option("--limit", metavar="N", type=click.IntRange(min=0), help="List at most N.")
@as_json
@host_command(writes=False)
async def list_invocations(
    context: Context, failed: bool, since: str | None, agent_type: str | None, limit: int | None, as_json: bool
) -> None:
    """List finished invocations, newest first. Sent and scheduled calls are included."""
    header: list[str] | None = ["TIME", "AGENT", "METHOD", "OUTCOME"]
    remaining, before = sys.maxsize if limit is None else limit, None
    while True:
        page = await context.admin.invocations(failed, since, agent_type, min(remaining, _PAGE_SIZE), before)
        summaries = page["invocations"][:remaining]
        if as_json:
            context.terminal.print_result("".join(format_json(summary) + "\n" for summary in summaries), end="")
        else:
            context.terminal.print_table(header, list(map(_format_row, summaries)))
        header, before, remaining = None, page["next"], remaining - len(summaries)
        if not (before and remaining):
            return
