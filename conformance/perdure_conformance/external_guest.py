"""Substitutes another SDK's component for the built-in guests."""

import asyncio
import functools
import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from perdure_host import Host, InvalidRequest

GUESTS = Path(__file__).parent / "guests"
CORE = GUESTS / "core"
_AGENT_CLASS = re.compile(r"^@agent\b.*\nclass (\w+)", re.M)


@functools.cache
def agent_types(guest: Path) -> set[str]:
    """Those that the source of a built-in guest defines."""
    files = sorted(guest.rglob("*.py")) if guest.is_dir() else [guest]
    return {name for file in files for name in _AGENT_CLASS.findall(file.read_text(encoding="utf-8"))}


def _list_guests() -> list[Path]:
    return [guest for guest in GUESTS.iterdir() if guest.suffix in ("", ".py")]


def _own_types(guest: Path) -> set[str]:
    """A name that several guests define refers to the core guest's agent, or to none."""
    if guest == CORE:
        return agent_types(CORE)
    uses = Counter(name for other in _list_guests() for name in agent_types(other))
    return {name for name in agent_types(guest) if uses[name] == 1}


class ExternalGuest:
    def __init__(self, component: Path) -> None:
        self.component = component.resolve()
        self._defined = asyncio.run(self._read_manifest())
        if not any(self._defined & _own_types(guest) for guest in _list_guests()):
            raise InvalidRequest(f"{component} defines none of the conformance agents, such as Counter or Payer")
        self._usable: set[str] = set()

    async def _read_manifest(self) -> set[str]:
        with tempfile.TemporaryDirectory() as data:
            async with Host(data, database="") as host:
                await host.deploy(self.component)
                return set((await host.admin.revisions())[-1]["types"])

    def app(self, app: Path) -> Path:
        """What to deploy instead of `app`. Skips the case if the component has none of its agents."""
        if not app.is_relative_to(GUESTS):
            return app
        self._usable = self._defined & _own_types(app)
        if not self._usable:
            pytest.skip(f"{self.component.name} defines no agent of the guest {app.name}")
        return self.component

    def require_agent_type(self, agent_type: str) -> None:
        if agent_type not in self._usable:
            pytest.skip(f"{self.component.name} does not define {agent_type}")

    def map_argument(self, argument: object) -> object:
        """The same for one argument of a command, which may be an app, an agent's id or a call."""
        if isinstance(argument, Path):
            return self.app(argument)
        if named := re.match(r"(\w+)\(", str(argument)):
            self.require_agent_type(named[1])
        return argument
