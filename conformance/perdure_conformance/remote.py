"""A world whose host is a running server."""

import asyncio
import contextlib
from typing import Any, NoReturn

import pytest

from perdure_host import Host
from perdure_host.api.operations import Operations
from perdure_host.client.remote import Remote
from perdure_host.errors import NotFound

from .external_guest import ExternalGuest
from .faults import Faults
from .waiting import wait_until_async
from .world import HostFixture

_QUIET_SECONDS = 0.1


def needs_control() -> NoReturn:
    pytest.skip("the case must control the host, which --url cannot")


async def all_agents(admin: Operations) -> dict[str, str]:
    """The status of each, by id."""
    found: dict[str, str] = {}
    while page := await admin.agents(next(reversed(found), "")):
        found |= {agent["id"]: agent["status"] for agent in page}
    return found


class RemoteHostFixture(HostFixture):
    """The case's agents are those that appear while it runs. They are deleted when it ends."""

    def __init__(self, remote: Remote, substitute: ExternalGuest | None) -> None:
        super().__init__({}, substitute)
        self._remote = remote
        self._others: set[str] | None = None

    @property
    def host(self) -> Host:
        needs_control()

    @property
    def faults(self) -> Faults:
        needs_control()

    @property
    def admin(self) -> Operations:
        return self._remote.admin

    async def _connect(self) -> None:
        if self._others is None:
            self._others = set(await all_agents(self.admin))

    async def _own_agents(self) -> dict[str, str]:
        if self._others is None:
            return {}
        return {name: status for name, status in (await all_agents(self.admin)).items() if name not in self._others}

    async def start(self, **settings: Any) -> None:
        if settings:
            needs_control()
        await self._connect()
        await self.crash()

    async def stop(self) -> None:
        needs_control()

    async def crash(self) -> None:
        for agent_id in await self._own_agents():
            await self.admin.crash(agent_id)

    async def wait_until_idle(self) -> None:
        """A server has no idle signal, so this waits until no oplog grows."""

        async def list_oplog_lengths() -> list[int]:
            return [(await self.admin.get(agent_id))["entries"] for agent_id in await self._own_agents()]

        async def is_stable() -> bool:
            before = await list_oplog_lengths()
            await asyncio.sleep(_QUIET_SECONDS)
            return before == await list_oplog_lengths()

        await wait_until_async(is_stable)

    async def finish(self) -> None:
        try:
            for agent_id in await self._own_agents():
                with contextlib.suppress(NotFound):
                    await self.admin.delete(agent_id)
        finally:
            await self._remote.close()
