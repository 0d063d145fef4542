"""The `perdure` command. The exit status is 0 on success, 1 if a call or update failed, and 2 for a usage error."""

import importlib

import click

# The module and function of each command. Only the invoked command's module is imported.
_COMMANDS = {
    "run": "apps.run",
    "call": "apps.call",
    "build": "apps.build",
    "deploy": "apps.deploy",
    "serve": "serve.serve",
    "exec": "exec.execute",
    "agent": "agents.agent",
    "invocation": "invocations.invocation",
    "promise": "promises.promise",
    "config": "config.config",
    "secret": "secrets.secret",
    "retry": "retries.retry",
    "limit": "limits.limit",
    "token": "tokens.token",
    "gc": "retention.gc",
    "backup": "backup.backup",
    "restore": "backup.restore",
    "accept-loss": "accept_loss.accept_loss",
    "migrate": "migrate.migrate",
    "conformance": "conformance.conformance",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, function = _COMMANDS[cmd_name].split(".")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            # click takes its suggestions from the commands that are loaded.
            raise click.NoSuchCommand(error.command_name, possibilities=_COMMANDS, ctx=ctx) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="perdure")
def main() -> None:
    """Durable agents in plain Python."""
