"""`serve --watch`: deploys each saved edit and updates the agents to it.

An edit is deployed as an overlay on a cached interpreter, so only a change of libraries needs a build.
"""

import asyncio
import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import watchfiles

from ..agents.updates import AGENT_FAILED
from ..api.bulk_update import list_update_candidates, update_agents
from ..api.development import deploy_edit
from ..api.host import Host
from ..build import BuildError, Source
from ..build.file_tracker import FileAccessTracker, are_fingerprints_current
from ..errors import NotFound, PerdureError
from ..revisions.catalog import Revision

# An editor may save in several steps.
_DEBOUNCE_MS = 50
# Polling covers a save made before the watcher started, and file systems that send no events.
_RECHECK_MS = 1000
_UPDATE_CONCURRENCY = 8
_MAX_REPORTED_FAILURES = 10


async def watch(
    host: Host, app: Path, report_progress: Callable[[str], None], ready: Callable[[], None] = lambda: None
) -> None:
    """Deploys `app` after each edit until it is cancelled. Calls `ready` once, after the first attempt to deploy."""
    async with asyncio.TaskGroup() as tasks:
        await _Watcher(host, Path(app), report_progress, ready, tasks).run()


async def _wait_for_change(tracker: FileAccessTracker) -> None:
    """Returns when a file or directory that `tracker` recorded may have changed."""
    if not tracker.are_stamps_reliable:
        await asyncio.sleep(_DEBOUNCE_MS / 1000)
        return
    events = watchfiles.awatch(
        *tracker.list_directories(),
        recursive=False,
        watch_filter=None,
        step=_DEBOUNCE_MS,
        debounce=4 * _DEBOUNCE_MS,
        rust_timeout=_RECHECK_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    # The deletion of a watched directory counts as a change.
    with contextlib.suppress(FileNotFoundError):
        async with contextlib.aclosing(events):
            async for _ in events:
                if not await asyncio.to_thread(are_fingerprints_current, tracker.fingerprints):
                    return


class _Watcher:
    def __init__(
        self,
        host: Host,
        app: Path,
        report_progress: Callable[[str], None],
        ready: Callable[[], None],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._host = host
        self._app = app
        self._report_progress = report_progress
        self._ready = functools.cache(ready)
        self._tasks = tasks
        self._current_revision: Revision | None = None
        self._agent_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self) -> None:
        deploy_task: asyncio.Task[None] | None = None
        last_key_or_error = ""
        while True:
            tracker = FileAccessTracker()
            try:
                source = await asyncio.to_thread(Source, self._app, None, tracker)
            except BuildError as error:
                if last_key_or_error != (last_key_or_error := str(error)):
                    self._report_error(last_key_or_error)
            else:
                if last_key_or_error != (last_key_or_error := source.key):
                    # The previous edit's top-level code may never return.
                    if deploy_task:
                        self._report_progress(f"{source.app.name} has changed")
                        deploy_task.cancel()
                    deploy_task = self._tasks.create_task(self._deploy_source(source))
            await _wait_for_change(tracker)

    def _report_error(self, message: str) -> None:
        self._report_progress(f"error: {message}")
        self._report_progress(
            f"Revision {self._current_revision.number} is still serving"
            if self._current_revision
            else "Waiting for an edit"
        )
        self._ready()

    async def _deploy_source(self, source: Source) -> None:
        try:
            revision, new = await deploy_edit(self._host, source)
        except PerdureError as error:
            self._report_error(str(error))
            return
        for warning in revision.record.manifest.warnings:
            self._report_progress(f"warning: {warning}")
        self._report_progress(f"{source.app.name} is {'now' if new else 'already'} revision {revision.number}")
        self._ready()
        self._current_revision = revision
        self._tasks.create_task(self._update_all(revision))

    async def _update_all(self, revision: Revision) -> None:
        """Updates every agent to `revision`. Stops early if a later revision is deployed."""
        update_counts, failure_count = Counter[str](), 0

        def report_result(agent_id: str, result: str | PerdureError) -> None:
            nonlocal failure_count
            if isinstance(result, str):
                update_counts[result] += 1
            # NotFound means that the agent was deleted after it was listed.
            elif not isinstance(result, NotFound):
                failure_count += 1
                if failure_count <= _MAX_REPORTED_FAILURES:
                    self._report_progress(f"{agent_id} stays on its revision: {result}")

        try:
            await update_agents(
                await list_update_candidates(self._host.admin, revision.number, skip_current=True),
                functools.partial(self._update_agent, to=revision.number),
                report_result,
                concurrency=_UPDATE_CONCURRENCY,
                should_stop=lambda: self._current_revision is not revision,
            )
        except PerdureError as error:
            self._report_progress(f"error: {error}")
        if counts := update_counts + Counter(failed=failure_count):
            summary = ", ".join(f"{count:,} {method_text}" for method_text, count in counts.items())
            self._report_progress(f"Agents updated to revision {revision.number}: {summary}")

    async def _update_agent(self, agent: str, to: int) -> str:
        """Updates one agent and returns a description of the update mode. Raises PerdureError if the update fails."""
        async with self._agent_locks.setdefault(agent, asyncio.Lock()):
            update, method_text = await self._host.admin.update(agent, to, "auto"), "by replay"
            if update["status"] == "failed" and update["code"] != AGENT_FAILED:
                update, method_text = await self._host.admin.update(agent, to, "manual"), "by snapshot"
        if update["status"] == "failed":
            raise PerdureError(f"{update['code']}: {update['details']}")
        return "when the present invocation ends" if update["status"] == "pending" else method_text
