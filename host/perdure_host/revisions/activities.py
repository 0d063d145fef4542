"""Runs the activities of stored revisions, and decides which of them this host may run.

An activity is native code with the host's privileges. Without `allow_activities`, the host runs only an archive that it
has itself made from source that its user named. A data directory remembers those archives. A database does not, since
whoever can write to it could then run code on every host.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ..build import Source, find_built
from ..build.cache import open_entry
from ..build.overlay import is_cached_overlay
from ..disk import write_checksummed
from ..errors import ActivitiesNotAllowed, InvalidComponent
from ..hostcalls.activities import ActivitySpec
from ..hostcalls.services import Services
from ..time_slices import import_on_thread
from .catalog import Catalog, RevisionRecord

if TYPE_CHECKING:
    from ..activities.attempts import AttemptOutcome, AttemptRequest
    from ..activities.pool import WorkerPool
    from ..activities.process import AttemptListener
    from ..activities.replacement import Replacement
    from ..activities.source import ActivitySource

#: The kind of the store's named values that are the digests of trusted archives.
_TRUSTED_ARCHIVES = "trusted-activities"
_MAX_ARCHIVE_BYTES = 512 << 20
_NOT_ALLOWED = (
    "has activities, which run outside the sandbox, and this host was not given its source; "
    "to run them, start the host with --allow-activities (the setting allow_activities)"
)
_named_source: ContextVar[Source | None] = ContextVar("named source", default=None)


def trust_source(source: Source) -> contextlib.AbstractContextManager[object]:
    """Returns a block in which this task deploys `source` as trusted, unless it is a built component.

    The trust does not travel with a request, so it has no effect on a deployment through a server.
    """
    return _named_source.set(None if source.prebuilt else source)


class RevisionActivities:
    """Implements `ActivityRunner`. `wake_agent` is called with the id of an agent that is no longer blocked."""

    def __init__(self, services: Services, catalog: Catalog, wake_agent: Callable[[str], None]) -> None:
        self._services = services
        self._settings = services.settings
        self._catalog = catalog
        self._wake_agent = wake_agent
        #: A test's functions that run in place of activities, by activity name.
        self.replacements: dict[str, Replacement] = {}
        #: The archives that this host, or an earlier worker of the same server, has made from named source.
        self.trusted_digests: set[str] = set()
        #: Only sources that may run, by the digests of the component and the overlay, and by that of the archive.
        self._sources_by_revision: dict[tuple[str, str | None], ActivitySource] = {}
        self._sources_by_digest: dict[str, ActivitySource] = {}
        self._blocked_agent_ids: set[str] = set()

    @functools.cached_property
    def _pool(self) -> WorkerPool:
        from ..activities.pool import WorkerPool

        return WorkerPool(self._settings.max_activity_workers)

    async def close(self) -> None:
        if "_pool" in vars(self):
            await self._pool.close()

    # Deployment

    async def check_deployment(self, record: RevisionRecord, *, is_current: bool) -> None:
        """Raises unless this host can run the activities of `record`. `is_current` marks a deployed component."""
        from ..activities.source import compute_digest

        named = _named_source.get()
        if not (named or is_current or self._settings.allow_activities):
            raise ActivitiesNotAllowed(f"the app {_NOT_ALLOWED}")
        archive = await self._read_archive(record)
        digest = compute_digest(archive)
        if (
            named
            and not self._is_trusted(digest)
            and await asyncio.to_thread(self._is_made_from, named, record, archive)
        ):
            self.trust_archive(digest)
        if not (self._settings.allow_activities or self._is_trusted(digest)):
            raise ActivitiesNotAllowed(f"the app {_NOT_ALLOWED}")
        if missing := self._open_source(archive).find_missing_requirements():
            imports = ", ".join(f"'{package}' ({location})" for package, location in missing.items())
            raise InvalidComponent(
                f"the app's activities import packages that the host lacks: {imports}; "
                "install them in the Python environment that the host runs in"
            )

    def _is_made_from(self, source: Source, record: RevisionRecord, archive: bytes) -> bool:
        """Compares contents, since a client may have deployed any component under the key of `source`."""
        from ..activities.source import ARCHIVE_PATH

        cache_dir = self._settings.cache_dir
        if record.overlay:
            is_cached = is_cached_overlay(source.key, cache_dir, record.component, record.overlay)
        else:
            is_cached = (built := find_built(source.key, cache_dir)) is not None and built.digest == record.component
        return is_cached or source.make_plan().contents.get(ARCHIVE_PATH) == archive

    def _is_trusted(self, digest: str) -> bool:
        return digest in self.trusted_digests or (
            not self._settings.database and self._services.store.get_value(_TRUSTED_ARCHIVES, digest) is not None
        )

    def trust_archive(self, digest: str) -> None:
        self.trusted_digests.add(digest)
        if not self._settings.database:
            self._services.store.set_value(_TRUSTED_ARCHIVES, digest, "true")
        # A host resumes its agents before it deploys the app that it was started with.
        while self._blocked_agent_ids:
            self._wake_agent(self._blocked_agent_ids.pop())

    async def _read_archive(self, record: RevisionRecord) -> bytes:
        from ..activities.source import ARCHIVE_PATH

        # A file of its own spares each start the index of the whole bundle.
        path = self._settings.cache_dir / "compiled" / f"{record.component}-{record.overlay or ''}.activities"
        if entry := open_entry(path):
            with entry.file:
                return bytes(entry.data)
        component = await self._catalog.load_record_component(record)
        archive = component.bundle.read_member(ARCHIVE_PATH, _MAX_ARCHIVE_BYTES)
        if archive is None:
            raise InvalidComponent("the component has activities but not their source; build it with `perdure build`")
        with contextlib.suppress(OSError):
            write_checksummed(path, archive)
        return archive

    def _open_source(self, archive: bytes) -> ActivitySource:
        from ..activities.source import ActivitySource
        from ..build.source import get_search_path

        return ActivitySource(archive, self._settings.cache_dir, get_search_path())

    # Attempts

    def find_activity(self, revision: int, name: str) -> ActivitySpec | None:
        return next(
            (spec for spec in self._catalog.get(revision).record.manifest.activities if spec.name == name), None
        )

    def get_env(self, revision: int) -> dict[str, str]:
        return self._catalog.get(revision).record.env

    async def run_attempt(self, revision: int, request: AttemptRequest, listener: AttemptListener) -> AttemptOutcome:
        if (spec := self.find_activity(revision, request.name)) is None:
            from ..activities.attempts import AttemptFailure

            return AttemptFailure("not-found", "", f"revision {revision} has no activity {request.name!r}")
        if replacement := self.replacements.get(request.name):
            return await replacement.run_attempt(request, listener, spec.timeout)
        await import_on_thread("perdure_host.activities.pool")
        record = self._catalog.get(revision).record
        key = record.component, record.overlay
        if key not in self._sources_by_revision:
            self._sources_by_revision[key] = await self._load_source(revision, request.agent_id)
        return await self._pool.run_attempt(self._sources_by_revision[key], request, listener, spec.timeout)

    async def _load_source(self, revision: int, agent_id: str) -> ActivitySource:
        from ..activities.source import compute_digest

        archive = await self._read_archive(self._catalog.get(revision).record)
        digest = compute_digest(archive)
        if not (self._settings.allow_activities or self._is_trusted(digest)):
            self._blocked_agent_ids.add(agent_id)
            raise ActivitiesNotAllowed(f"revision {revision} {_NOT_ALLOWED}")
        if digest not in self._sources_by_digest:
            self._sources_by_digest[digest] = self._open_source(archive)
        return self._sources_by_digest[digest]
