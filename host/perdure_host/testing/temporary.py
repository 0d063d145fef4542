"""The host for a test. It runs on its own thread, so agents keep running while the test does other work."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import msgspec

from perdure import codec

from ..api.development import deploy_for_development
from ..api.handles import AgentHandle, SyncAgentHandle, create_target
from ..api.operations import Operations, Runner, SyncOperations
from ..api.typed_calls import TypedCalls
from ..client.loop_thread import LoopThread
from ..errors import InvocationError, NotFound, PerdureError
from ..settings import Settings
from .clock import ControllableClock
from .driver import Driver

Duration = float | timedelta
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# Any other setting from the shell, especially a database, is meant for a real host.
_INHERITED_SETTINGS = ("cache", "compiler")


def _to_microseconds(moment: datetime) -> int:
    if moment.utcoffset() is None or moment < _EPOCH:
        raise ValueError(f"give a time from 1970 on with a time zone, such as tzinfo=UTC, not {moment}")
    return (moment - _EPOCH) // _MICROSECOND


class Controls(TypedCalls[Any]):
    """The operations of a test. The methods of a `TemporaryHost` block, and those of its `aio` are awaited."""

    def __init__(self, driver: Driver, run: Runner) -> None:
        self._driver = driver
        self._run = run
        #: The operations of the command line: `host.admin.state('Counter("a")')`.
        self.admin: Any = SyncOperations(driver.operations, run)

    def _get_transport(self) -> tuple[Operations, Runner]:
        return self._driver.operations, self._run

    def deploy(
        self, app: str | os.PathLike[str], *, env: Mapping[str, str] | None = None, files: Sequence[str] | None = None
    ) -> Any:
        """Deploys `app` and returns the number of its revision. Only a change of its libraries needs a build."""

        async def deploy_app() -> int:
            return (await deploy_for_development(self._driver.host, app, env, files))["revision"]

        return self._run(deploy_app())

    def agent(self, agent_type: str | type, /, *positional: Any, **named: Any) -> Any:
        """Returns a handle. While its call is awaited, the clock skips the time in which all agents only wait."""
        target = create_target(agent_type, positional, named)
        return SyncAgentHandle(AgentHandle(self._driver.operations, target), self._run)

    def replace_activity(self, activity: Callable[..., Any] | str, replacement: Callable[..., Any]) -> None:
        """Runs `replacement` in this process in place of an activity, which is given as its function or its name.

        With a name, the app must be deployed already, and `replacement` needs annotations.
        """
        from ..activities.replacement import Replacement, resolve_activity

        if isinstance(activity, str):
            revisions = self._driver.host.runtime.catalog.list_revisions()
            names = sorted({spec.name for revision in revisions for spec in revision.record.manifest.activities})
            if activity not in names:
                raise NotFound(
                    f"no activity {activity!r} is deployed; the deployed ones are: {', '.join(names) or 'none'}"
                )
        declared = resolve_activity(activity, replacement)
        self._driver.replacements[declared.name] = Replacement(declared, replacement)

    def complete(self, promise: str, value: Any = None) -> Any:
        """Completes the promise with this id."""
        return self.admin.complete_promise(promise, codec.dumps(codec.to_json(value)))

    def settle(self) -> Any:
        """Returns once every agent is idle or only waiting. No time is skipped."""
        return self._run(self._driver.wait_until_idle())

    def crash(self, *, down_for: Duration | datetime = 0) -> Any:
        """Discards all uncommitted state and restarts the host. Handles stay valid."""
        return self._run(self._driver.crash(self._resolve_instant(down_for)))

    def advance(self, by: Duration | datetime) -> Any:
        """Advances the clock by seconds or a timedelta, or to a datetime, and runs the due work in order."""
        return self._run(self._driver.advance(self._resolve_instant(by)))

    def hold_time(self) -> Any:
        """Freezes the clock, so that only `advance` and `crash` change it."""
        return self._run(self._driver.freeze_time())

    def release_time(self) -> Any:
        """Lets the clock run again from the time at which it is frozen."""
        return self._run(self._driver.resume_time())

    @property
    def now(self) -> datetime:
        """The current time, as agents see it."""
        return _EPOCH + self._driver.clock.now() * _MICROSECOND

    def _resolve_instant(self, wait: Duration | datetime) -> int:
        now = self.now
        if not isinstance(wait, datetime):
            wait = now + (wait if isinstance(wait, timedelta) else timedelta(seconds=wait))
        if _to_microseconds(wait) < _to_microseconds(now):
            raise ValueError(f"the clock cannot go back from {now} to {wait}; to start it earlier, give `now`")
        return _to_microseconds(wait)


class TemporaryHost(Controls):
    """Runs for the length of a `with` block, on data that is then deleted. Other keywords are settings.

    With `now`, the clock is frozen at that time. `timeout` limits a call, `settle` or `advance`, in real seconds.
    """

    def __init__(self, *, now: datetime | None = None, timeout: float = 60, **settings: Any) -> None:
        defaults = {
            name: value for name, value in msgspec.structs.asdict(Settings()).items() if name not in _INHERITED_SETTINGS
        }
        self._settings = defaults | settings
        self._data = settings.get("data")
        driver = Driver(ControllableClock(None if now is None else _to_microseconds(now)), timeout)
        super().__init__(driver, self._run_blocking)
        #: The same host for async tests: `await host.aio.agent("Counter", "a").increment()`.
        self.aio = Controls(driver, self._run_async)
        self._thread: LoopThread | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            data = self._data or stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-test-"))
            self._thread = LoopThread("perdure-host", self._driver.kill)
            stack.callback(self._thread.stop)
            self._thread.run(self._driver.start(**self._settings | {"data": data}, on_output=_print_output))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread = None
        self._cleanup.close()

    def _run_blocking(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self._get_loop_thread(coroutine).run(coroutine)
        except PerdureError as error:
            raise error.with_traceback(None) from _create_cause(error)

    async def _run_async(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await self._get_loop_thread(coroutine).run_async(coroutine)
        except PerdureError as error:
            raise error.with_traceback(None) from _create_cause(error)

    def _get_loop_thread(self, coroutine: Coroutine[Any, Any, Any]) -> LoopThread:
        if self._thread is None:
            coroutine.close()
            raise RuntimeError("a TemporaryHost works only inside its `with` block")
        return self._thread


class AgentTraceback(Exception):
    """Shows where in the agent's code an invocation failed."""


def _create_cause(error: PerdureError) -> AgentTraceback | None:
    traceback = error.traceback.rstrip() if isinstance(error, InvocationError) else ""
    return AgentTraceback(f"\n{traceback}") if traceback else None


def __tracebackhide__(info: Any) -> bool:
    """Makes pytest omit this module's frames from the report of a Perdure error."""
    return isinstance(info.value, PerdureError)


def _print_output(agent_id: str, stream: str, data: bytes) -> None:
    """Writes an agent's output to the test's stdout or stderr, which pytest captures."""
    (sys.stdout if stream == "stdout" else sys.stderr).write(data.decode(errors="replace"))
