"""`Client`: the interface of `Host`, implemented by requests to a server."""

import os
import threading
from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from typing import Any, Self, cast, overload

from ..api.deployment import deploy_app
from ..api.handles import AgentHandle, SyncAgentHandle, create_target
from ..api.operations import Operations, Runner, SyncOperations
from ..api.typed_calls import TypedCalls
from ..settings import load_settings
from .loop_thread import LoopThread
from .remote import create_remote

type _Path = str | os.PathLike[str]
type _Env = Mapping[str, str] | None
type _Files = Sequence[str] | None


class Client[Admin = SyncOperations](TypedCalls[Admin]):
    """A client of the server at `url`. Its methods block, except inside `async with`, where they are awaited.

    Threads may share a blocking client. `token` defaults to PERDURE_TOKEN, and then to the token in the directory
    `data` if `url` is that directory's server. The type parameter tells type checkers which mode the client is in.
    """

    def __init__(self, url: str, token: str | None = None, *, data: _Path | None = None) -> None:
        self._settings = load_settings(token=token, data=data)
        self._remote = create_remote(url, self._settings)
        self._is_async = False
        self._thread: LoopThread | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Client[Operations]:
        self.close()
        self._is_async = True
        return cast(Client[Operations], self)

    async def __aexit__(self, *_: object) -> None:
        self._is_async = False
        await self._remote.close()

    def close(self) -> None:
        """Closes a blocking client's connections. Its next request opens a new one."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread:
            thread.stop()

    @overload
    def agent(
        self: Client[SyncOperations], agent_type: str | type, /, *args: Any, **kwargs: Any
    ) -> SyncAgentHandle: ...
    @overload
    def agent(self: Client[Operations], agent_type: str | type, /, *args: Any, **kwargs: Any) -> AgentHandle: ...
    def agent(self, agent_type: str | type, /, *args: Any, **kwargs: Any) -> AgentHandle | SyncAgentHandle:
        """Returns a handle of the agent with these constructor arguments. Its first invocation creates it."""
        handle = AgentHandle(self._remote.public, create_target(agent_type, args, kwargs))
        return handle if self._is_async else SyncAgentHandle(handle, self._run_blocking)

    @property
    def admin(self) -> Admin:
        """The operations, as in `client.admin.get('Counter("a")')`. They need the admin token."""
        admin = self._remote.admin
        return cast(Admin, admin if self._is_async else SyncOperations(admin, self._run_blocking))

    @overload
    def deploy(self: Client[SyncOperations], app: _Path, *, env: _Env = None, files: _Files = None) -> int: ...
    @overload
    def deploy(self: Client[Operations], app: _Path, *, env: _Env = None, files: _Files = None) -> Awaitable[int]: ...
    def deploy(self, app: _Path, *, env: _Env = None, files: _Files = None) -> int | Awaitable[int]:
        """Builds `app` locally if needed, deploys it, and returns its revision number. Needs the admin token."""
        coroutine = self._deploy_app(app, env, files)
        return coroutine if self._is_async else self._run_blocking(coroutine)

    async def _deploy_app(self, app: _Path, env: _Env, files: _Files) -> int:
        result = await deploy_app(self._remote.admin, app, env, files, self._settings.cache_dir, lambda _: None)
        return result["revision"]

    def _get_transport(self) -> tuple[Operations, Runner | None]:
        return self._remote.public, None if self._is_async else self._run_blocking

    def _run_blocking[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            thread = self._thread = self._thread or LoopThread("perdure-client", self._remote.close)
        return thread.run(coroutine)
