"""The commands that drop data: `agent delete`, `agent compact` and `gc`."""

from collections.abc import AsyncIterator

import click

from ..errors import NotFound, PerdureError
from .context import Context, as_json, host_command
from .terminal import format_json


async def _iterate_agent_ids(context: Context, agent_type: str | None) -> AsyncIterator[str]:
    after = prefix = f"{agent_type}(" if agent_type else ""
    while page := await context.admin.agents(after):
        for info in page:
            if not info["id"].startswith(prefix):
                return
            yield info["id"]
        after = page[-1]["id"]


@click.command()
@click.argument("agent_id", metavar="[ID]", required=False)
@click.option("--type", "agent_type", metavar="T", help="Delete the agents of this type, and print their ids.")
@click.option("--idle-for", metavar="DURATION", help="Only those with no pending work and no call for this long: 7d.")
@click.option("--dry-run", is_flag=True, help="Print the ids, and delete nothing.")
@host_command(writes=True)
async def delete(
    context: Context, agent_id: str | None, agent_type: str | None, idle_for: str | None, dry_run: bool
) -> int:
    """Delete an agent and its oplog, or many."""
    if (agent_id is None) == (not agent_type):
        raise click.UsageError("give either an ID or --type")
    if agent_id is not None:
        if not await context.admin.delete(agent_id, idle_for, dry_run):
            context.terminal.print_note(f"{agent_id} has pending work or a more recent call")
            return 1
        if dry_run:
            context.terminal.print_result(agent_id)
        return 0
    if not any(agent_type in revision["types"] for revision in await context.admin.revisions()):
        raise NotFound(f"no agent type {agent_type!r} is deployed")
    count = 0
    async for each_id in _iterate_agent_ids(context, agent_type):
        try:
            if await context.admin.delete(each_id, idle_for, dry_run):
                context.terminal.print_result(each_id)
                count += 1
        except NotFound:
            continue
    context.terminal.print_note(f"{'Would delete' if dry_run else 'Deleted'} {count:,} agents")
    return 0


@click.command()
@click.argument("agent_id", metavar="[ID]", required=False)
@click.option("--all", "is_all", is_flag=True, help="Compact every agent.")
@as_json
@host_command(writes=True)
async def compact(context: Context, agent_id: str | None, is_all: bool, as_json: bool) -> int:
    """Drop an agent's history before its newest snapshot. It can no longer be reverted to there."""
    if (agent_id is None) != is_all:
        raise click.UsageError("give either an ID or --all")

    async def compact_agent(agent_id: str) -> bool:
        result = await context.admin.compact(agent_id)
        text = f"was not compacted: {result['reason']}" if result["reason"] else f"now begins at index {result['to']}"
        context.terminal.print_result(format_json(result) if as_json else f"{result['id']} {text}")
        return not result["reason"]

    if agent_id is not None:
        return 0 if await compact_agent(agent_id) else 1
    status = 0
    async for each_id in _iterate_agent_ids(context, None):
        try:
            await compact_agent(each_id)
        except PerdureError as error:
            context.terminal.print_note(f"error: {error}")
            status = 1
    return status


@click.command()
@as_json
@host_command(writes=True)
async def gc(context: Context, as_json: bool) -> None:
    """Remove the revisions that no agent refers to, and return free disk space."""
    result = await context.admin.gc()
    revisions = ", ".join(map(str, result["revisions"])) or "none"
    text = f"Removed revisions: {revisions}. Freed {result['freed_bytes'] / 1e6:,.1f} MB"
    context.terminal.print_result(format_json(result) if as_json else text)
