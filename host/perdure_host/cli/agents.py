"""`perdure agent`: commands that inspect and manage agents."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import InvalidRequest
from .context import Context, as_json, host_command
from .formatting import format_agent, format_entry
from .log_tail import LogReader
from .retention import compact, delete
from .terminal import escape_newlines, format_json
from .update import update

if TYPE_CHECKING:
    from ..api.models import EntryInfo, EntryPage

_id_argument = click.argument("agent_id", metavar="ID")
_STATUSES = ("idle", "running", "sleeping", "blocked", "interrupted", "failed")
_EFFECTS = ("read-local", "read-remote", "write-local", "write-remote")


@click.group()
def agent() -> None:
    """Inspect and manage agents. An ID is written as in Python: 'Counter("a")'."""


agent.add_command(update)
agent.add_command(compact)
agent.add_command(delete)


@agent.command("list")
@click.option("--status", type=click.Choice(_STATUSES), help="Only agents with this status.")
@click.option("--after", metavar="ID", default="", help="Start after this id, to continue from an earlier page.")
@click.option("--limit", metavar="N", type=click.IntRange(min=0), help="List at most N agents.")
@as_json
@host_command(writes=False)
async def list_agents(context: Context, status: str | None, after: str, limit: int | None, as_json: bool) -> None:
    """List the agents in order of id."""
    header: list[str] | None = ["ID", "STATUS", "REVISION"]
    remaining = sys.maxsize if limit is None else limit
    while True:
        page = await context.admin.agents(after, remaining, status)
        if as_json:
            context.terminal.print_result("".join(format_json(info) + "\n" for info in page), end="")
        else:
            context.terminal.print_table(header, [[info["id"], info["status"], str(info["revision"])] for info in page])
        if not page:
            return
        header, after, remaining = None, page[-1]["id"], remaining - len(page)


@agent.command()
@_id_argument
@as_json
@host_command(writes=False)
async def get(context: Context, agent_id: str, as_json: bool) -> None:
    """Show an agent's status, snapshots and updates."""
    info = await context.admin.get(agent_id)
    if as_json:
        context.terminal.print_json(info)
        return
    context.terminal.print_result("\n".join(format_agent(info)))


@agent.command()
@_id_argument
@click.option("--from", "first", metavar="INDEX", type=int, default=1, help="Start at this entry.")
@click.option("--to", "last", metavar="INDEX", type=int, help="End at this entry.")
@click.option("--tail", metavar="N", type=click.IntRange(min=0), help="Search only the last N entries.")
@click.option("--kind", "kinds", metavar="KIND", multiple=True, help="Only entries of this kind, such as snapshot.")
@click.option("--function", metavar="TEXT", default="", help="Only host calls whose name contains TEXT.")
@click.option("--effect", type=click.Choice(_EFFECTS), help="Only host calls with this effect.")
@as_json
@host_command(writes=False)
async def oplog(
    context: Context,
    agent_id: str,
    first: int,
    last: int | None,
    tail: int | None,
    kinds: list[str],
    function: str,
    effect: Any,
    as_json: bool,
) -> None:
    """Print an agent's oplog."""
    if tail is not None:
        end = (await context.admin.get(agent_id))["entries"]
        last = end if last is None else min(last, end)
        first = max(first, last - tail + 1)
    page: EntryPage = {"entries": [], "next": first, "done": False}
    while not page["done"]:
        page = await context.admin.find_entries(agent_id, page["next"], last, list(kinds), function, effect)
        lines = map(format_json if as_json else format_entry, page["entries"])
        context.terminal.print_result("".join(f"{line}\n" for line in lines), end="")


@agent.command()
@_id_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until Ctrl-C.")
@as_json
@host_command(writes=False)
async def logs(context: Context, agent_id: str, follow: bool, as_json: bool) -> None:
    """Print what an agent has written to stdout and stderr."""

    def print_entry(entry: EntryInfo) -> None:
        context.terminal.print_result(format_json(entry) + "\n" if as_json else entry["text"], end="")

    reader = LogReader(context, agent_id, 1, print_entry)
    await reader.print_new_output()
    if follow:
        context.terminal.interrupt_message = ""
        await reader.follow_output()


@agent.command()
@_id_argument
@click.option("--at", metavar="INDEX", type=int, help="As of the last invocation finished by this entry.")
@as_json
@host_command(writes=False)
async def state(context: Context, agent_id: str, at: int | None, as_json: bool) -> None:
    """Print an agent's state as JSON. This is a dry run with no effects."""
    context.terminal.print_json(await context.admin.state(agent_id, at))
    for call in (await context.admin.get(agent_id))["calls"] if at is None else ():
        if call["running"]:
            context.terminal.print_note(f"This is the state before {call['method']}, which has not finished")


def _write_file(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None


@agent.command()
@_id_argument
@click.option("-o", "--output", metavar="FILE", required=True, type=click.Path(dir_okay=False, path_type=Path))
@host_command(writes=False)
async def snapshot(context: Context, agent_id: str, output: Path) -> None:
    """Write the newest snapshot's payload to a file, and print its MIME type."""
    mime_type, payload = await context.admin.snapshot(agent_id)
    _write_file(output, payload)
    context.terminal.print_result(mime_type)


@agent.command()
@_id_argument
@click.argument("path", required=False)
@as_json
@host_command(writes=False)
async def files(context: Context, agent_id: str, path: str | None, as_json: bool) -> None:
    """List an agent's files, or write the one at PATH to stdout."""
    if path is not None:
        content, stdout = await context.admin.read_file(agent_id, path), sys.stdout.buffer
        if stdout.isatty():
            context.terminal.print_result(content.decode(errors="replace"), end="")
        else:
            stdout.write(content)
        return
    file_infos = await context.admin.files(agent_id)
    if as_json:
        for file in file_infos:
            context.terminal.print_json(file)
    else:
        context.terminal.print_table(
            ["PATH", "TYPE", "SIZE"], [[f["path"], f["type"], f"{f['size']:,}"] for f in file_infos]
        )


@agent.command()
@_id_argument
@as_json
@host_command(writes=False)
async def verify(context: Context, agent_id: str, as_json: bool) -> int:
    """Check that recovery from a snapshot matches full replay."""
    problems = await context.admin.verify(agent_id)
    if as_json:
        context.terminal.print_json({"ok": not problems, "problems": problems})
    else:
        context.terminal.print_result("\n".join(problems) or "Recovery from a snapshot gives what full replay gives.")
    return int(bool(problems))


@agent.command()
@_id_argument
@click.option("--to", metavar="INDEX", type=int, help="Keep the entries up to this one.")
@click.option("--invocations", metavar="N", type=int, help="Undo this many invocations.  [default: 1]")
@click.option("--drop-queued", is_flag=True, help="Drop the queued calls, which otherwise run after the revert.")
@as_json
@host_command(writes=True)
async def revert(
    context: Context, agent_id: str, to: int | None, invocations: int | None, drop_queued: bool, as_json: bool
) -> None:
    """Revert an agent to an earlier point. Nothing is deleted, and no effect is undone."""
    result = await context.admin.revert(agent_id, to, invocations, drop_queued)
    if as_json:
        context.terminal.print_json(result)
        return
    context.terminal.print_result(f"Reverted {result['id']} to index {result['to']}, on revision {result['revision']}")
    if result["queued"]:
        context.terminal.print_result(f"Calls that stay queued: {result['queued']:,}")
    if result["dropped"]:
        lines = [
            f"{call['index']:>6}  {escape_newlines(call['method'])} (key {call['key']})" for call in result["dropped"]
        ]
        context.terminal.print_result("\n".join(["These calls were dropped:", *lines]))
    if result["not_undone"]:
        context.terminal.print_result(
            "\n".join(["These remote writes stay done:", *map(format_entry, result["not_undone"])])
        )


@agent.command()
@_id_argument
@click.option("--at", metavar="INDEX", type=int, help="Copy the oplog up to this entry.")
@click.option("--phantom", metavar="UUID", help="The copy's phantom id.  [default: a new one]")
@as_json
@host_command(writes=True)
async def fork(context: Context, agent_id: str, at: int | None, phantom: str | None, as_json: bool) -> None:
    """Copy an agent, and print the copy's id."""
    result = await context.admin.fork(agent_id, at, phantom)
    context.terminal.print_result(format_json(result) if as_json else result["id"])


@agent.command()
@_id_argument
@click.argument("key")
@click.option("--running", is_flag=True, help="If it has started, raise CancelledError in it.")
@host_command(writes=True)
async def cancel(context: Context, agent_id: str, key: str, running: bool) -> None:
    """Cancel the queued call that has the idempotency key KEY."""
    await context.admin.cancel(agent_id, key, running)


def _add_action_command(name: str, summary: str) -> None:
    @agent.command(name, help=summary)
    @_id_argument
    @host_command(writes=True)
    async def action(context: Context, agent_id: str) -> None:
        await getattr(context.admin, name)(agent_id)


_add_action_command("interrupt", "Stop an agent until it is resumed.")
_add_action_command("resume", "Resume an interrupted agent.")
_add_action_command("crash", "Discard an agent's instance, so that it recovers from its oplog.")
