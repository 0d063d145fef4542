"""`perdure serve`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from .context import extract_settings, report_errors, store_options
from .terminal import Terminal

if TYPE_CHECKING:
    from ..api.host import Host


async def deploy_and_report(host: Host, app: str) -> None:
    from ..api.deployment import deploy_app
    from . import logs

    deployed = await deploy_app(host.admin, app, None, None, host.settings.cache_dir, logs.report_progress)
    for warning in deployed["warnings"]:
        logs.report_progress(f"warning: {warning}")
    logs.report_progress(f"Revision {deployed['revision']} has {', '.join(deployed['types'])}")
    if deployed["new"] and deployed["revision"] > 1 and await host.admin.agents(limit=1):
        logs.report_progress("Existing agents stay on their revisions; `perdure agent update --all` moves them")


@click.command()
@click.argument("app", required=False)
@click.option("--port", type=int, help="0 selects a free port.  [default: 9881]")
@click.option("--bind", metavar="ADDRESS", help="A non-loopback address needs PERDURE_TOKEN.  [default: 127.0.0.1]")
@click.option("--watch", is_flag=True, help="Deploy APP again, and update its agents, whenever it is saved.")
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="Host processes. Needs a database.")
@click.option("--advertise", metavar="HOST[:PORT]", help="This host's address for other hosts on the database.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="A Host header that a proxy may forward.")
@click.option("--allow-origin", metavar="ORIGIN", multiple=True, help="An origin whose pages may call agents.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text on a terminal, else json]")
@click.option("--access-log", is_flag=True, help="Log every request.")
@store_options
def serve(app: str | None, watch: bool, workers: int, **options: Any) -> None:
    """Deploy APP if it is given, resume unfinished work, and accept calls over HTTP."""
    if watch and not app:
        raise click.UsageError("--watch needs an APP")
    if watch and workers > 1:
        raise click.UsageError("--watch cannot be combined with --workers")
    import asyncio

    import uvloop

    from ..server import lifecycle
    from ..settings import load_settings
    from . import logs

    terminal = Terminal()

    async def deploy_on_start(host: Host, ready: Callable[[], None]) -> None:
        if app and watch:
            from ..server import reload

            await reload.watch(host, Path(app), logs.report_progress, ready)
        elif app:
            await deploy_and_report(host, app)
        ready()

    def announce_url(url: str, token: str) -> None:
        # Output that is not a terminal may be collected as a log.
        sign_in = f"#token={quote(token, safe='')}" if sys.stdout.isatty() else ""
        logs.flush_log()
        terminal.print_result(f"Serving on {url}\nInspector: {url}/ui{sign_in}")
        if not (sign_in or settings.token):
            logs.report_progress(f"The admin token is in {Path(settings.data, 'token')}")

    with report_errors(terminal):
        settings = load_settings(**extract_settings(options))
        lifecycle.reserve_descriptors()
        logs.start_logging("text" if watch and settings.log_format == "auto" else settings.log_format)
        try:
            if workers > 1:
                from ..server.workers.supervisor import Supervisor

                budget = {"max_resident_bytes": max(1, settings.max_resident_bytes // workers)}
                # With -P, a module in the working directory cannot shadow one of the host's.
                command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
                supervisor = Supervisor(load_settings(**extract_settings(options) | budget), workers, command)
                raise SystemExit(asyncio.run(supervisor.run(app, announce_url)))
            uvloop.run(
                lifecycle.serve(
                    settings, deploy_on_start, announce_url, on_progress=logs.report_progress, on_output=logs.log_output
                )
            )
        finally:
            logs.flush_log()
