"""`perdure retry`: retry policies that apply to every agent of the host."""

import click

from .context import Context, as_json, host_command


@click.group()
def retry() -> None:
    """Set named retry policies for agents' requests."""


@retry.command("set")
@click.argument("name")
@click.argument("policy")
@click.option("--when", metavar="PREDICATE", help="The failures that it applies to, such as 'status_in(429, 503)'.")
@click.option(
    "--priority", type=int, default=0, help="The matching policy with the highest priority applies.  [default: 0]"
)
@host_command(writes=True, creates_data=True)
async def set_rule(context: Context, name: str, policy: str, when: str | None, priority: int) -> None:
    """Set NAME to POLICY, such as 'exponential("100ms").max_retries(5)'."""
    await context.admin.set_retry_rule(name, policy, when, priority)


@retry.command()
@click.argument("name")
@host_command(writes=True)
async def unset(context: Context, name: str) -> None:
    """Remove NAME."""
    await context.admin.unset_retry_rule(name)


@retry.command("list")
@as_json
@host_command(writes=False)
async def list_rules(context: Context, as_json: bool) -> None:
    """Show the policies in the order in which they are matched."""
    rules = await context.admin.retry_rules()
    if as_json:
        for rule in rules:
            context.terminal.print_json(rule)
    else:
        rows = [[rule["name"], str(rule["priority"]), rule["policy"], rule["when"] or ""] for rule in rules]
        context.terminal.print_table(["NAME", "PRIORITY", "POLICY", "WHEN"], rows)
