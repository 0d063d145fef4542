"""`perdure agent update`."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ..errors import PerdureError
from .context import Context, as_json, host_command

if TYPE_CHECKING:
    from ..api.models import UpdateOutcome, UpdateResult

_CONCURRENCY = 32


def describe_update(update: UpdateOutcome, *, dry_run: bool = False) -> str:
    target = "the newest revision" if update["to"] is None else f"revision {update['to']}"
    description = f"update to {target} ({update['mode']})"
    if update["status"] == "failed":
        return f"{'Would fail' if dry_run else 'Failed'} {description}: {update['code']}: {update['details']}"
    return {
        "succeeded": f"{'Would succeed:' if dry_run else 'Succeeded:'} {description}",
        "pending": f"Pending {description}: it is applied once the agent runs and finishes its current invocation",
        "unchanged": f"Already on revision {update['to']}",
    }[update["status"]]


def report_update(report_progress: Callable[[str], None], update: UpdateResult, *, dry_run: bool = False) -> bool:
    """Prints the result of an update. Returns False if it failed."""
    report_progress(f"{update['id']}: {describe_update(update, dry_run=dry_run)}")
    return update["status"] != "failed"


@click.command()
@click.argument("agent_id", metavar="ID", required=False)
@click.option("--all", "update_all", is_flag=True, help="Every agent whose type the revision defines.")
@click.option("--mode", type=click.Choice(["auto", "manual"]), default="auto", show_default=True)
@click.option("--to", metavar="REVISION", type=int, help="[default: the newest with the agent's type]")
@click.option("--dry-run", is_flag=True, help="Test the update on the real oplog, without effects or new entries.")
@as_json
@host_command(writes=lambda options: not options["dry_run"])
async def update(
    context: Context,
    agent_id: str | None,
    update_all: bool,
    mode: Any,
    to: int | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Update agents to another revision, by replay (auto) or from a snapshot (manual)."""
    if update_all == (agent_id is not None):
        raise click.UsageError("give an agent's id or --all")
    terminal, counts = context.terminal, Counter[str]()
    update_function = context.admin.try_update if dry_run else context.admin.update

    def report_result(result: UpdateResult) -> None:
        counts[result["status"]] += 1
        if as_json:
            terminal.print_json(result)
        elif agent_id or result["status"] in ("failed", "pending"):
            report_update(terminal.print_result, result, dry_run=dry_run)

    if agent_id:
        report_result(await update_function(agent_id, to, mode))
        return int(counts["failed"] > 0)

    from ..api.bulk_update import list_update_candidates, update_agents

    agent_ids = await list_update_candidates(context.admin, to)
    progress_text = f"Updating {len(agent_ids):,} agents"

    def report_with_progress(updated_id: str, result: UpdateResult | PerdureError) -> None:
        if isinstance(result, PerdureError):
            code, details = result.code, str(result)
            result = {"id": updated_id, "to": to, "mode": mode, "status": "failed", "code": code, "details": details}
        report_result(result)
        terminal.show_progress(progress_text, counts.total(), len(agent_ids))

    terminal.show_progress(progress_text, 0, len(agent_ids))
    await update_agents(
        agent_ids, lambda each: update_function(each, to, mode), report_with_progress, concurrency=_CONCURRENCY
    )
    summary = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())) or "no agents"
    (terminal.print_note if as_json else terminal.print_result)(f"{'Dry run: ' if dry_run else ''}{summary}")
    return int(counts["failed"] > 0)
