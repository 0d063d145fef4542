"""The composition root: constructs a store, a runtime and the cluster routing in the caller's process."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from ..agents.runtime import Runtime
from ..clock import Clock
from ..errors import ReadOnly
from ..hostcalls.messaging import MessageRouter
from ..settings import load_settings
from ..storage import open_store
from ..storage.store import Store
from .deployment import deploy_app
from .handles import AgentHandle, create_target
from .operations import Operations, create_local_operations

if TYPE_CHECKING:
    from ..cluster.router import Router


class Host:
    """Runs agents for the duration of an `async with` block. Other keyword arguments are settings, like `allow_net`.

    With `resume`, agents that have unfinished work run without being called. A `read_only` host can inspect a store
    that another host has locked, and raises ReadOnly for every operation that can write. If any host on a `database`
    is `serving`, only such hosts run agents.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        resume: bool = True,
        read_only: bool = False,
        serving: bool = False,
        clock: Clock | None = None,
        on_progress: Callable[[str], None] = lambda text: None,
        on_output: Callable[[str, str, bytes], None] | None = None,
        **settings: Any,
    ) -> None:
        self.settings = load_settings(data=data, **settings)
        self._resume = resume and not read_only
        self._read_only = read_only
        self._serving = serving
        self._router: Router | None = None
        self._cluster_message_router: MessageRouter
        self._clock = clock or Clock()
        self._on_progress = on_progress
        self._on_output = on_output
        self.runtime: Runtime
        #: The operations of the command line: `await host.admin.get('Counter("a")')`.
        self.admin: Operations

    async def __aenter__(self) -> Self:
        settings = self.settings
        store = await open_store(settings, writable=not self._read_only, report_progress=self._on_progress)
        is_clustered = bool(settings.database) and not self._read_only
        try:
            self.runtime = self._create_runtime(store, is_clustered=is_clustered)
        except BaseException:
            store.close()
            raise
        self.runtime.start()
        if is_clustered:
            await self._join_cluster()
        else:
            self.admin = create_local_operations(self.runtime, read_only=self._read_only)
        return self

    def _create_runtime(self, store: Store, *, is_clustered: bool) -> Runtime:
        arguments = self.settings, store, self._clock, self._on_progress, self._on_output
        if not is_clustered:
            return Runtime(*arguments, resume=self._resume)
        from ..storage.postgres.store import PostgresStore

        assert isinstance(store, PostgresStore)
        return Runtime(
            *arguments,
            resume=self._resume,
            is_agent_owned=store.lease.is_agent_owned,
            # The host owns no agent, and so sends no message, until `_join_cluster` has set this.
            get_message_router=lambda: self._cluster_message_router,
        )

    async def _join_cluster(self) -> None:
        from .routing import Routing

        try:
            routing = Routing(self.runtime, serving=self._serving, resume=self._resume)
            self.admin, self._cluster_message_router = routing.admin, routing.message_router
            self._router = routing.router
            await routing.router.start()
        except BaseException:
            await self.close()
            raise

    @property
    def available(self) -> bool:
        """False while the host cannot reach its database. Calls wait during that time."""
        return self._router is None or self._router.membership.is_lease_valid

    def begin_leaving(self) -> None:
        """Hands each agent over to another host on the same database, once it has no effect in flight."""
        if self._router:
            self._router.membership.begin_leaving()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes the host. Unless cancelled, first waits up to `drain_seconds` for effects and due snapshots."""
        try:
            if kind is None or issubclass(kind, Exception):
                self.begin_leaving()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.settings.drain_seconds):
                        await self.runtime.wait_until_idle()
        finally:
            await self.close()

    async def close(self, *, commit: bool = True) -> None:
        """Stops the host immediately. If `commit` is false, uncommitted entries are lost, as in a crash."""
        try:
            await self.runtime.close(commit=commit and not self._read_only)
        finally:
            if self._router:
                self._router.close()
            self.runtime.store.close()

    async def deploy(
        self,
        app: str | os.PathLike[str],
        *,
        env: Mapping[str, str] | None = None,
        files: Sequence[str] | None = None,
    ) -> int:
        """Builds `app` unless its build is cached, deploys it, and returns the number of its revision.

        Each of `files` is `SRC:DEST[:rw]`. If `env` or `files` is None, a new revision keeps that of its predecessor.
        """
        if self._read_only:
            raise ReadOnly("the operation `deploy`")
        deployed = await deploy_app(self.admin, app, env, files, self.settings.cache_dir, self._on_progress)
        return deployed["revision"]

    def agent(self, agent_type: str | type, /, *positional: Any, **named: Any) -> AgentHandle:
        """Returns a handle of the agent with these constructor arguments. Its first call creates it."""
        return AgentHandle(self.admin, create_target(agent_type, positional, named))
