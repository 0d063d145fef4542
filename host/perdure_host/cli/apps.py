"""The commands that build or deploy an app, and call its agents."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import InvalidRequest, NotFound
from .context import Context, as_json, host_command, parse_pairs, report_errors
from .log_tail import stream_output
from .terminal import Terminal
from .update import report_update
from .wait_notice import explain_long_wait

if TYPE_CHECKING:
    from ..agents.references import Arguments, Target
    from ..api.models import DeployResult

    Calls = Sequence[tuple[Target, str, Arguments]]

_env_option = click.option("--env", metavar="K=V", multiple=True, help="An environment variable for the agents.")
_files_option = click.option(
    "--files", metavar="SRC:DEST[:rw]", multiple=True, help="A file or directory that each agent starts with."
)
_key_option = click.option("--idempotency-key", "key", metavar="K", help="Repeating a key returns the first outcome.")


def _reject_call_as_app(_context: click.Context, _parameter: click.Parameter, app: str) -> str:
    if app.endswith(")") and not os.path.exists(app):
        raise click.UsageError("give APP, such as counter.py, before the calls; `perdure call` needs none")
    return app


def _reject_app_as_call(_context: click.Context, _parameter: click.Parameter, calls: list[str]) -> list[str]:
    if calls and os.path.exists(calls[0]):
        raise click.UsageError(f"`perdure call` takes only calls; to deploy {calls[0]} and call it, use `perdure run`")
    return calls


@click.command()
@click.argument("app", callback=_reject_call_as_app)
@click.argument("calls", metavar="CALL...", nargs=-1, required=True)
@click.option("--update", is_flag=True, help="First update the called agents to this code.")
@click.option("--mode", type=click.Choice(["auto", "manual"]), default="auto", help="The mode of --update.")
@_env_option
@_files_option
@_key_option
@host_command(writes=True, creates_data=True)
async def run(
    context: Context,
    app: str,
    calls: list[str],
    update: bool,
    mode: str,
    env: list[str],
    files: list[str],
    key: str | None,
) -> int:
    """Build APP if needed, deploy it, and make each CALL, such as 'Counter("a").increment(by=2)'."""
    from ..api.syntax import parse_call

    parsed = [parse_call(text) for text in calls]
    _print_warnings(context, await _deploy_for_run(context, app, parse_pairs("--env", env) or None, files or None))
    for agent_id in dict.fromkeys([await context.admin.identify(target) for target, _, _ in parsed]):
        try:
            agent = await context.admin.get(agent_id)
        except NotFound:
            continue
        if agent["revision"] == agent["newest_revision"]:
            continue
        if not update:
            context.terminal.print_note(
                f"{agent_id} is on revision {agent['revision']}, and the newest is {agent['newest_revision']}; "
                "--update moves it there"
            )
        elif not report_update(context.terminal.print_note, await context.admin.update(agent_id, None, mode)):  # type: ignore[arg-type]
            return 1
    await _run_calls(context, parsed, key)
    return 0


@click.command()
@click.argument("calls", metavar="CALL...", nargs=-1, required=True, callback=_reject_app_as_call)
@click.option("--send", is_flag=True, help="Print each call's key once it is queued, instead of its result.")
@_key_option
@host_command(writes=True)
async def call(context: Context, calls: list[str], send: bool, key: str | None) -> None:
    """Make each CALL on the deployed revisions."""
    from ..api.syntax import parse_call

    parsed = [parse_call(text) for text in calls]
    if not send:
        await _run_calls(context, parsed, key)
        return
    for index, parsed_call in enumerate(parsed):
        context.terminal.print_json(
            {"key": await context.admin.send(*parsed_call, None if key is None else _derive_call_key(key, index))}
        )


def _derive_call_key(key: str, index: int) -> str:
    return f"{key}:{index + 1}" if index and key else key


async def _run_calls(context: Context, calls: Calls, key: str | None) -> None:
    from perdure.errors import StreamReset

    from ..api.item_stream import ItemStream

    if key is None:
        key = await _get_command_key(context, calls)
    for index, parsed_call in enumerate(calls):
        call_key = _derive_call_key(key, index)
        lines = ItemStream(context.admin, None, parsed_call, call_key, str)
        async with (
            stream_output(context, parsed_call[0]) as print_new_output,
            explain_long_wait(context, parsed_call[0], call_key),
        ):
            while True:
                try:
                    line = await anext(lines)
                except StopAsyncIteration:
                    break
                except StreamReset as reset:
                    context.terminal.print_note(f"All but the first {reset.kept_count} items are withdrawn")
                    continue
                if not lines.is_generator:
                    await print_new_output()
                context.terminal.print_result("\n".join([line, *lines.take_buffered_items()]))


async def _get_command_key(context: Context, calls: Calls) -> str:
    """Returns a new idempotency key, or that of an interrupted run of this command, so that no call runs twice."""
    from ..agents.mailbox import COMMAND_KEY

    canonical_calls = [
        (await context.admin.identify(target), *method_and_arguments) for target, *method_and_arguments in calls
    ]
    prefix = f"{COMMAND_KEY}{hashlib.sha256(ascii(canonical_calls).encode()).hexdigest()[:16]}-"
    for agent_id in dict.fromkeys(agent_id for agent_id, *_ in canonical_calls):
        if keys := await context.admin.unfinished_keys(str(agent_id), prefix):
            context.terminal.print_note(f"Joining the unfinished call that this command made earlier to {agent_id}")
            return prefix + keys[0].removeprefix(prefix).partition(":")[0]
    return prefix + os.urandom(8).hex()


async def _deploy_for_run(
    context: Context, app: str, env: dict[str, str] | None, files: list[str] | None
) -> DeployResult:
    from ..api.deployment import deploy_app
    from ..api.development import deploy_for_development

    if context.host and not context.settings.database:
        return await deploy_for_development(context.host, app, env, files)
    # A server would start all its new agents from this revision, and an overlay makes each start slower.
    show_progress = context.terminal.show_progress
    return await deploy_app(context.admin, app, env, files, context.cache_dir, show_progress, allow_overlay=True)


def _print_warnings(context: Context, deployed: DeployResult) -> None:
    for warning in deployed["warnings"]:
        context.terminal.print_note(f"warning: {warning}")


@click.command()
@click.argument("app")
@_env_option
@_files_option
@click.option("--clear-env", is_flag=True, help="Do not inherit the previous revision's environment variables.")
@click.option("--clear-files", is_flag=True, help="Do not inherit the previous revision's initial files.")
@as_json
@host_command(writes=True, creates_data=True)
async def deploy(
    context: Context, app: str, env: list[str], files: list[str], clear_env: bool, clear_files: bool, as_json: bool
) -> None:
    """Store APP as a revision, which new agents will use, and print its number.

    Without --env it keeps the previous revision's variables, and without --files its files.
    """
    from ..api.deployment import deploy_app

    variables = parse_pairs("--env", env) if env or clear_env else None
    deployed = await deploy_app(
        context.admin,
        app,
        variables,
        files if files or clear_files else None,
        context.cache_dir,
        context.terminal.show_progress,
    )
    _print_warnings(context, deployed)
    context.terminal.print_json(deployed if as_json else deployed["revision"])


@click.command()
@click.argument("app", type=click.Path(path_type=Path))
@click.option("-o", "--output", metavar="FILE.wasm", required=True, type=click.Path(dir_okay=False, path_type=Path))
def build(app: Path, output: Path) -> None:
    """Build APP into a WebAssembly component."""
    from .. import build as builder
    from ..settings import load_settings

    terminal = Terminal()
    with report_errors(terminal):
        cache_dir = load_settings().cache_dir
        component = builder.build(builder.Source(app, cache_dir), cache_dir, terminal.show_progress)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(component, output)
        except OSError as error:
            raise InvalidRequest(f"cannot write {output}: {error.strerror or error}") from None
        terminal.print_note(f"Built {output} ({output.stat().st_size / 1e6:.0f} MB)")
