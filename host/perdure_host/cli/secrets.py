"""`perdure secret`: the values that the host substitutes for `secret(name)`."""

import sys

import click

from .context import Context, as_json, host_command


@click.group()
def secret() -> None:
    """Set the credentials that agents use and never see."""


def _read_value(context: click.Context, _parameter: click.Parameter, hosts: tuple[str, ...]) -> tuple[str, ...]:
    """Reads the secret's value before the host is opened, so that the prompt does not hold the data directory."""
    if sys.stdin.isatty():
        context.params["value"] = click.prompt("Value", hide_input=True, err=True).strip()
    else:
        try:
            context.params["value"] = sys.stdin.buffer.read().decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise click.UsageError("the value on stdin is not UTF-8") from None
    return hosts


def _reject_value(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> None:
    """Unlike click's error for an extra argument, this one does not repeat it."""
    if words:
        raise click.UsageError("give the value on stdin or at the prompt, so that it stays out of the shell's history")


@secret.command("set")
@click.argument("name", is_eager=True)
@click.argument("words", metavar="", nargs=-1, is_eager=True, expose_value=False, callback=_reject_value)
@click.option(
    "--for",
    "hosts",
    metavar="HOST[:PORT]",
    multiple=True,
    callback=_read_value,
    help="A host that may receive it. With none, it is usable only in hmac and compare_digest.",
)
@host_command(writes=True, creates_data=True)
async def set_secret(context: Context, name: str, hosts: tuple[str, ...], value: str) -> None:
    """Set NAME to the value on stdin, or prompt for one."""
    await context.admin.set_secret(name, value, list(hosts))
    if not hosts:
        context.terminal.print_note(f"Without --for HOST, no request may carry {name}; it works only in hmac")


@secret.command()
@click.argument("name")
@host_command(writes=True)
async def unset(context: Context, name: str) -> None:
    """Remove NAME."""
    await context.admin.unset_secret(name)


@secret.command("list")
@as_json
@host_command(writes=False)
async def list_secrets(context: Context, as_json: bool) -> None:
    """Show each secret's name and hosts."""
    secrets = await context.admin.secrets()
    if not as_json:
        context.terminal.print_table(["NAME", "FOR"], [[info["name"], " ".join(info["hosts"])] for info in secrets])
        return
    for info in secrets:
        context.terminal.print_json(info)
