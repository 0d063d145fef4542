"""The pytest plugin that runs the cases: their fixtures, and the options that choose what is checked."""

import asyncio
import inspect
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from perdure_host.client.remote import create_remote
from perdure_host.settings import Settings, load_settings
from perdure_host.testing import TemporaryHost

from .command import Command
from .external_guest import ExternalGuest
from .postgres import fresh_schema
from .remote import RemoteHostFixture, needs_control
from .server import Server
from .world import GUESTS, HostFixture

_CASE_SECONDS = 600
# Any other setting from the shell would change what the cases see.
_INHERITED = ("PERDURE_CACHE", "PERDURE_COMPILER")
_SHELL_SETTINGS = pytest.StashKey[Settings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--evict", action="store_true", help="Evict each agent after every invocation.")
    parser.addoption("--url", help="Run the cases against this server.")
    parser.addoption("--database", help="Run the cases on this PostgreSQL database.")
    parser.addoption("--guest", type=Path, help="Run the cases on this build of the conformance agents.")
    parser.addoption("--rule", action="append", default=[], help="Run only the cases of this rule.")
    parser.addoption("--soak", action="store_true", help="Make the long runs of tests that have one.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rule(*ids): the rules of the specification that a case checks")
    config.addinivalue_line("markers", "soak: set on each test that has a long run")
    if config.getoption("url"):
        config.stash[_SHELL_SETTINGS] = load_settings()
    for name in [name for name in os.environ if name.startswith("PERDURE_") and name not in _INHERITED]:
        del os.environ[name]


def list_rules(item: pytest.Item) -> list[str]:
    return sorted({rule for marker in item.iter_markers("rule") for rule in marker.args})


def pytest_itemcollected(item: pytest.Item) -> None:
    if "soak" in getattr(item, "fixturenames", ()):
        item.add_marker("soak")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if expected := set(config.getoption("rule")):
        config.hook.pytest_deselected(items=[item for item in items if expected.isdisjoint(list_rules(item))])
        items[:] = [item for item in items if not expected.isdisjoint(list_rules(item))]
    for item in items:
        item.user_properties += [("rule", rule) for rule in list_rules(item)]
        checks_another = any(config.getoption(name) for name in ("url", "database", "guest"))
        if checks_another and "data" not in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.skip("the case runs only the built-in code"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Runs each `async def` case on a loop of its own. One that hangs fails."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None

    async def run() -> None:
        try:
            async with asyncio.timeout(_CASE_SECONDS):
                names = inspect.signature(pyfuncitem.obj).parameters
                await pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
        finally:
            if isinstance(world := pyfuncitem.funcargs.get("world"), HostFixture):
                await world.finish()

    asyncio.run(run())
    return True


@pytest.fixture(scope="session")
def soak(pytestconfig: pytest.Config) -> bool:
    return bool(pytestconfig.getoption("soak"))


@pytest.fixture(scope="session")
def substitute(pytestconfig: pytest.Config) -> ExternalGuest | None:
    component = pytestconfig.getoption("guest")
    return ExternalGuest(component) if component else None


@pytest.fixture
def server() -> Iterator[Server]:
    with Server() as running:
        yield running


@pytest.fixture
def data(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The data directory that `world` and `perdure` share."""
    monkeypatch.setenv("PERDURE_SECRET_KEY", "a key that only these cases use")
    return tmp_path / "data"


@pytest.fixture
def data_directory(data: Path, pytestconfig: pytest.Config) -> Path:
    """The same, for a case that looks inside it, and so cannot check another store."""
    if pytestconfig.getoption("url") or pytestconfig.getoption("database"):
        pytest.skip("the case looks inside a data directory")
    return data


@pytest.fixture
def set_host_variable(monkeypatch: pytest.MonkeyPatch, pytestconfig: pytest.Config) -> Callable[[str, str], None]:
    """Changes the environment of the host under test."""
    if pytestconfig.getoption("url"):
        needs_control()
    return monkeypatch.setenv


@pytest.fixture
def host_settings(data: Path, pytestconfig: pytest.Config) -> Iterator[dict[str, Any]]:
    """What the options change for every host of a case."""
    settings: dict[str, Any] = {"max_resident": 0} if pytestconfig.getoption("evict") else {}
    if not (database := pytestconfig.getoption("database")):
        yield settings
        return
    with fresh_schema(database) as schema:
        yield settings | {"database": database, "database_schema": schema}


@pytest.fixture
def world(
    data: Path, host_settings: dict[str, Any], substitute: ExternalGuest | None, pytestconfig: pytest.Config
) -> HostFixture:
    if url := pytestconfig.getoption("url"):
        return RemoteHostFixture(create_remote(url, pytestconfig.stash[_SHELL_SETTINGS]), substitute)
    return HostFixture({"data": data, "allow_net": ["127.0.0.1"]} | host_settings, substitute)


@pytest.fixture
def timed_host(
    data: Path, host_settings: dict[str, Any], substitute: ExternalGuest | None, pytestconfig: pytest.Config
) -> Iterator[TemporaryHost]:
    """A host with `scheduled.py`, whose clock is frozen three days before Europe's summer time of 2030 begins."""
    if pytestconfig.getoption("url"):
        needs_control()
    if substitute:
        substitute.require_agent_type("Nightly")
    now = datetime(2030, 3, 28, 9, 30, tzinfo=UTC)
    with TemporaryHost(now=now, data=data, allow_net=["127.0.0.1"], allow_activities=True, **host_settings) as host:
        host.deploy(substitute.app(GUESTS / "scheduled.py") if substitute else GUESTS / "scheduled.py")
        yield host


@pytest.fixture
def perdure(
    data: Path,
    tmp_path: Path,
    host_settings: dict[str, Any],
    substitute: ExternalGuest | None,
    pytestconfig: pytest.Config,
) -> Iterator[Command]:
    if pytestconfig.getoption("url"):
        needs_control()
    with Command(data, tmp_path, substitute) as command:
        command.env |= {f"PERDURE_{name.upper()}": str(value) for name, value in host_settings.items()}
        yield command
