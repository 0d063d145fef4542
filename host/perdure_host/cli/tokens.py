"""`perdure token`: named tokens, each of which authenticates a distinct principal."""

import click

from .context import Context, as_json, host_command, parse_pairs


@click.group()
def token() -> None:
    """Manage the tokens that callers present to a server."""


@token.command()
@click.argument("name")
@click.option("--claim", "claims", metavar="K=V", multiple=True, help="Agents see it in principal().val.")
@host_command(writes=True, creates_data=True)
async def create(context: Context, name: str, claims: list[str]) -> None:
    """Print a new token for NAME. It is shown only this once."""
    context.terminal.print_result(await context.admin.create_token(name, parse_pairs("--claim", claims)))


@token.command("list")
@as_json
@host_command(writes=False)
async def list_tokens(context: Context, as_json: bool) -> None:
    """List the tokens' names and claims."""
    tokens = await context.admin.tokens()
    if as_json:
        for fields in tokens:
            context.terminal.print_json(fields)
        return
    rows = [[fields.pop("name"), " ".join(f"{name}={value}" for name, value in fields.items())] for fields in tokens]
    context.terminal.print_table(["NAME", "CLAIMS"], rows)


@token.command()
@click.argument("name")
@host_command(writes=True)
async def revoke(context: Context, name: str) -> None:
    """Revoke NAME's token, effective from the next request."""
    await context.admin.revoke_token(name)
