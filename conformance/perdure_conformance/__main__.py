"""`perdure conformance`: runs the installed cases, whatever the current directory holds."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import click
import pytest

from perdure_host import Host
from perdure_host.cli.context import report_errors
from perdure_host.cli.terminal import Terminal
from perdure_host.client.remote import create_remote
from perdure_host.settings import load_settings

from .external_guest import ExternalGuest
from .postgres import fresh_schema
from .report import RuleTable
from .rules import RULES

_CASES = Path(__file__).parent / "cases"
_PYTEST_OPTIONS = (
    *("-c", os.devnull, f"--rootdir={_CASES}", f"--confcutdir={_CASES}", "-p", "no:cacheprovider"),
    *("-p", "perdure_conformance.plugin", "--import-mode=importlib", "-q", "--tb=short"),
    *("-o", "junit_suite_name=perdure", "-o", "junit_family=xunit1"),
    # Each case's data directory holds a 30 MB component.
    *("-o", "tmp_path_retention_policy=failed"),
    # Its signal handlers would replace those of an engine that --guest has started, and a trap would be fatal.
    *("-p", "no:faulthandler"),
)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--database", metavar="URL", help="Check this PostgreSQL database in place of a data directory.")
@click.option("--url", metavar="URL", help="Check a server that has no other work. PERDURE_TOKEN is its admin token.")
@click.option("--guest", metavar="FILE.wasm", type=_FILE, help="Check another SDK's build of the conformance agents.")
@click.option("--evict", is_flag=True, help="Evict each agent after every invocation.")
@click.option("--rule", "rules", metavar="ID", multiple=True, type=click.Choice(list(RULES)), help="Only this rule.")
@click.option("--junit", metavar="FILE", type=_FILE, help="Also write the results as JUnit XML.")
def main(
    database: str | None, url: str | None, guest: Path | None, evict: bool, rules: tuple[str, ...], junit: Path | None
) -> None:
    """Check this host, a store, a server or a guest against the specification."""
    if url and (database or evict):
        raise click.UsageError("a server has its own settings, so --url goes with neither --database nor --evict")
    # One clear error is better than the same one from every case.
    with report_errors(Terminal()):
        if guest:
            ExternalGuest(guest)
        if url:
            asyncio.run(_check_server(url))
        if database:
            asyncio.run(_open(database))
    given = {"database": database, "url": url, "guest": guest, "junitxml": junit}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    options += [f"--rule={rule}" for rule in rules] + ["--evict"] * evict
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Concurrent pytest runs delete each other's temporary directories in the default location.
    with tempfile.TemporaryDirectory(prefix="perdure-conformance-") as scratch:
        status = pytest.main([str(_CASES), *_PYTEST_OPTIONS, f"--basetemp={scratch}", *options], plugins=[RuleTable()])
    raise SystemExit(int(status != 0))


async def _check_server(url: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        remote = create_remote(url, load_settings())
        stack.push_async_callback(remote.close)
        await remote.admin.revisions()


async def _open(database: str) -> None:
    with contextlib.ExitStack() as cleanup:
        schema = fresh_schema(database)
        async with Host(database=database, database_schema=schema.__enter__()):
            cleanup.push(schema)


main(prog_name="perdure conformance")
