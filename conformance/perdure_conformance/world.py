"""What a case sees of the host under test."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from perdure_host import Host, PerdureError
from perdure_host.agents.references import Target
from perdure_host.api.deployment import deploy_app
from perdure_host.api.development import deploy_for_development
from perdure_host.api.handles import AgentHandle
from perdure_host.api.operations import Operations
from perdure_host.api.syntax import encode_arguments
from perdure_host.settings import load_settings

from .caching import cache_compiled_code, preserve_wal
from .external_guest import GUESTS as GUESTS
from .external_guest import ExternalGuest
from .faults import CrashPoint, Faults


class HostFixture:
    """A host, started by the first `deploy`, that a case can crash. Its agents may reach 127.0.0.1.

    A host may serve many cases, so a case names its agents by `name` and takes revision numbers from `deploy`.
    """

    def __init__(self, settings: dict[str, Any], substitute: ExternalGuest | None = None) -> None:
        self._settings = settings
        self._substitute = substitute
        self._host: Host | None = None
        self._faults = Faults()
        self._kept: contextlib.ExitStack | None = None
        self._deployed = False
        self.name = new_name()

    @property
    def host(self) -> Host:
        """The built-in host itself. A case that uses it cannot check another."""
        assert self._host is not None, "deploy a guest first"
        return self._host

    @property
    def admin(self) -> Operations:
        return self.host.admin

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which another process can open the same store."""
        return self._settings

    @property
    def faults(self) -> Faults:
        return self._faults

    @property
    def commits(self) -> int:
        return self.faults.commits

    async def deploy(
        self, guest: str | Path, *, env: dict[str, str] | None = None, files: Any = None, as_overlay: bool = False
    ) -> int:
        """`guest` is a file or package under `guests/`, or the path of any app.

        With `as_overlay`, the built-in host deploys it as `perdure run` does, which saves a build.
        """
        app = self._substitute.app(GUESTS / guest) if self._substitute else GUESTS / guest
        await self._connect()
        if not self._deployed:
            # A revision would otherwise keep what another case deployed.
            self._deployed, env, files = True, env or {}, files or []
        if as_overlay and self._host:
            return (await deploy_for_development(self._host, app, env, files))["revision"]
        cache_dir = load_settings(cache=self._settings.get("cache")).cache_dir
        deployed = await deploy_app(self.admin, app, env, files, cache_dir, lambda *_: None)
        return int(deployed["revision"])

    async def _connect(self) -> None:
        if self._host is None:
            await self.start()

    def agent(self, agent_type: str, *identity: Any) -> AgentHandle:
        """With no identity, the agent whose one constructor argument is `name`."""
        if self._substitute:
            self._substitute.require_agent_type(agent_type)
        return AgentHandle(self.admin, Target(agent_type, encode_arguments(identity or [self.name], {})))

    def id(self, agent_type: str, name: str | None = None) -> str:
        if self._substitute:
            self._substitute.require_agent_type(agent_type)
        return f'{agent_type}("{name or self.name}")'

    async def oplog(self, agent_id: str, kind: str | None = None) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        while page := await self.admin.oplog(agent_id, entries[-1]["index"] + 1 if entries else 1):
            entries += page
        return [entry for entry in entries if kind in (None, entry["kind"])]

    async def output(self, agent_id: str) -> str:
        """All that the agent has printed."""
        return "".join(entry["text"] for entry in await self.oplog(agent_id, "output"))

    async def start(self, **settings: Any) -> None:
        """Starts the host, after stopping any that runs, with these keywords of `Host` from now on."""
        await self.stop()
        self._settings |= settings
        await self._open()

    async def _open(self) -> None:
        self._host = await Host(**self._settings).__aenter__()
        self._faults.attach_store(self._host.runtime.services.store)

    async def _close(self) -> None:
        host, self._host = self._host, None
        if host:
            await host.close(commit=not self._faults.dead.is_set())

    async def stop(self) -> None:
        try:
            await self._close()
        finally:
            if self._kept:
                self._kept.close()
                self._kept = None

    async def finish(self) -> None:
        """Called when the case is over."""
        await self.stop()

    async def wait_until_idle(self) -> None:
        """Returns once every agent is idle or only waiting, and due snapshots are stored."""
        # A host that has just started scans for unfinished work in its first event-loop iteration.
        await asyncio.sleep(0)
        await self.host.runtime.wait_until_idle()
        await asyncio.sleep(0)

    async def kill(self) -> None:
        """Stops the host and loses all that is not on disk."""
        self.faults.dead.set()
        await self.stop()

    async def crash(self) -> None:
        """Kills the host and starts it again. Handles and `admin` from before are void."""
        self._faults.dead.set()
        if self._kept is None:
            self._kept = contextlib.ExitStack()
            self._kept.enter_context(cache_compiled_code())
            if not self._settings.get("database"):
                self._kept.enter_context(preserve_wal(Path(self._settings["data"])))
        await self._close()
        await self._open()

    async def each_crash(self) -> AsyncIterator[CrashPoint | None]:
        """Repeats a scenario under a new `name`: once cleanly, then crashed before and after each commit.

        The scenario does each step through `retry_across_crashes`.
        """
        faults = self.faults
        faults.commits = 0
        yield None
        await self.wait_until_idle()
        clean = faults.commits
        # Timing decides which entries share a commit, so a run may have more commits than the clean one.
        for commit in range(1, 2 * clean + 1):
            crashes = faults.crashes
            for after in (False, True):
                self.name, faults.commits, faults.point = new_name(), 0, CrashPoint(commit, after)
                yield faults.point
                await self.wait_until_idle()
                faults.point = None
                if faults.dead.is_set():
                    await self.crash()
                elif commit > clean and faults.crashes == crashes:
                    return

    async def retry_across_crashes[T](self, step: Callable[[], Awaitable[T]]) -> T:
        """Does a step as a client would: again, if the host crashes. Calls in it need idempotency keys."""
        while True:
            dead = self._faults.dead
            # A step may be waiting for an agent other than the one whose commit failed.
            attempt, death = asyncio.ensure_future(step()), asyncio.ensure_future(dead.wait())
            try:
                await asyncio.wait([attempt, death], return_when=asyncio.FIRST_COMPLETED)
                if not dead.is_set() or (attempt.done() and not isinstance(attempt.exception(), PerdureError)):
                    return attempt.result()
            finally:
                death.cancel()
                attempt.cancel()
            await self.crash()

    @contextlib.contextmanager
    def fail_commits(self, after_seconds: float = 0) -> Iterator[None]:
        """Meanwhile each commit fails, after blocking for a time, and the host lives on."""
        self.faults.fail_after_seconds = after_seconds
        try:
            yield
        finally:
            self.faults.fail_after_seconds = None


def new_name() -> str:
    return uuid.uuid4().hex[:12]
