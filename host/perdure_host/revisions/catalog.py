"""The stored revisions. A revision never changes, and its component is never built again."""

import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from ..build import Built
from ..errors import Damaged, NotFound
from ..files import InitialFile, Tree
from ..hostcalls.services import Services
from .component import CompiledComponent
from .manifest import AgentType, Manifest

#: The kind of the named values that are the numbers of the revisions whose content `gc` removes.
REMOVED_REVISIONS = "removed-revision"


class RevisionRecord(msgspec.Struct, frozen=True):
    """A revision as it is stored: JSON, after its SHA-256."""

    time: int
    #: The hash of its sources, and the SHA-256 of the component.
    source: str
    component: str
    env: dict[str, str]
    files: list[InitialFile]
    manifest: Manifest
    #: The SHA-256 of the app's own files, where the component is only an interpreter for them.
    overlay: str | None = None
    #: Whether it runs with canonical NaNs. Records of format 1 lack this field.
    canonical_nans: bool = False

    def list_digests(self) -> list[str]:
        """Returns the digests of all stored content that the revision needs."""
        return [self.component, *filter(None, [self.overlay]), *(file.digest.hex() for file in self.files)]


class Revision:
    def __init__(self, number: int, record: RevisionRecord) -> None:
        self.number = number
        self.record = record
        self.types: dict[str, AgentType] = {agent.name: agent for agent in record.manifest.agents}


class Catalog:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._revisions: dict[int, Revision] = {}
        self._corrupt_numbers: set[int] = set()
        self._newest_by_type: dict[str, Revision] = {}
        self._parameter_counts: dict[str, set[int]] = {}
        #: Keyed by the digest of the component, and that of the overlay if there is one.
        self._loaded: dict[tuple[str, str | None], CompiledComponent] = {}
        self._loading: dict[str, asyncio.Task[tuple[CompiledComponent, Manifest]]] = {}
        #: Returns an initial file's content by its digest.
        self.read_file: Callable[[bytes], bytes] = functools.lru_cache(4)(lambda key: self._read_content(key.hex()))
        self.load_new_revisions()

    def _get_last_number(self) -> int:
        return max([0, *self._revisions, *self._corrupt_numbers])

    def prepare_revision_check(self) -> Callable[[], bool]:
        """Returns a function for any thread, which returns whether the store has revisions that are not loaded."""
        last_number = self._get_last_number()
        return lambda: bool(self._store.read_revisions(last_number))

    def load_new_revisions(self, *, reload_all: bool = False) -> None:
        """Reads the revisions that were added since the last call or, with `reload_all`, all of them."""
        rows = self._store.read_revisions(0 if reload_all else self._get_last_number())
        if reload_all:
            self._revisions, self._corrupt_numbers, self._newest_by_type = {}, set(), {}
        for number, stored in rows:
            if not isinstance(stored, bytes) or hashlib.sha256(stored[32:]).digest() != stored[:32]:
                self._corrupt_numbers.add(number)
                continue
            revision = self._revisions[number] = Revision(number, msgspec.json.decode(stored[32:], type=RevisionRecord))
            self._newest_by_type.update(dict.fromkeys(revision.types, revision))
            for name, agent_type in revision.types.items():
                self._parameter_counts.setdefault(name, set()).add(len(agent_type.parameters))

    def get_parameter_counts(self, agent_type: str) -> set[int]:
        """Returns each number of parameters that the type's constructor has had in any revision."""
        return self._parameter_counts.get(agent_type, set())

    def list_revisions(self) -> list[Revision]:
        return list(self._revisions.values())

    def get(self, number: int) -> Revision:
        if number in self._corrupt_numbers:
            raise Damaged(f"revision {number} fails its checksum; restore the data directory from a backup")
        if number not in self._revisions:
            raise NotFound(f"there is no revision {number}")
        return self._revisions[number]

    def list_removed_numbers(self) -> set[int]:
        return set(map(int, self._store.list_values(REMOVED_REVISIONS)))

    def get_newest(self, agent_type: str) -> Revision:
        if agent_type not in self._newest_by_type:
            deployed_types = ", ".join(sorted(self._newest_by_type)) or "none; deploy an app first, or check --data"
            raise NotFound(f"no agent type {agent_type!r} is deployed; the deployed types are: {deployed_types}")
        revision = self._newest_by_type[agent_type]
        # A corrupt revision may be the newest one for this type.
        return self.get(max(revision.number, *self._corrupt_numbers)) if self._corrupt_numbers else revision

    def find_current(self, source: str) -> Revision | None:
        """Returns the revision built from `source`, if it is still the newest for all of its agent types."""
        # Another host on the same database may have deployed it.
        self.load_new_revisions()
        for revision in reversed(self._revisions.values()):
            if revision.record.source == source and all(
                self._newest_by_type[name] is revision for name in revision.types
            ):
                return None if revision.number < max(self._corrupt_numbers, default=0) else revision
        return None

    def find_predecessor(self, manifest: Manifest) -> Revision | None:
        """Returns the newest revision that defines any of the manifest's agent types."""
        candidates = [
            self._newest_by_type[agent.name] for agent in manifest.agents if agent.name in self._newest_by_type
        ]
        return max(candidates, key=lambda revision: revision.number, default=None)

    def uses_canonical_nans(self, component: str) -> bool:
        """Returns False for a component that has run without them, since its histories may depend on that."""
        records = (revision.record for revision in self._revisions.values())
        return all(record.canonical_nans for record in records if record.component == component)

    async def validate_component(self, built: Built, overlay: bytes | None) -> Manifest:
        """Compiles and instantiates a component, and returns its manifest. Raises if it cannot be deployed."""
        component, manifest = await self._load_once(built.digest, lambda: bytes(built.data), None)
        if overlay is None:
            return manifest
        component = component.with_overlay(overlay)
        manifest = await component.read_manifest()
        # The checks of a deployment load the overlay before it is stored.
        self._loaded.setdefault((built.digest, hashlib.sha256(overlay).hexdigest()), component)
        return msgspec.structs.replace(manifest, mounts=[path for _, path in component.bundle.open_mounts()])

    def add(self, record: RevisionRecord) -> Revision:
        """Stores `record` as the next revision. Its content must be stored already."""
        text = msgspec.json.encode(record)
        number = self._store.add_revision(hashlib.sha256(text).digest() + text)
        self.load_new_revisions()
        # Validators of earlier revisions are rarely used again, and `serve --watch` can create hundreds of revisions.
        for component in self._loaded.values():
            component.close_idle_validators()
        return self._revisions[number]

    def install_files(self, tree: Tree, files: Sequence[InitialFile]) -> None:
        tree.install_files(files, self.read_file)

    def load_component(self, revision: Revision) -> Awaitable[CompiledComponent]:
        return self.load_record_component(revision.record)

    async def load_record_component(self, record: RevisionRecord) -> CompiledComponent:
        digest, overlay = key = record.component, record.overlay
        if component := self._loaded.get(key):
            return component
        component, _ = await self._load_once(
            digest, lambda: self._read_content(digest), None if overlay else record.manifest
        )
        return (
            self._loaded.setdefault(key, component.with_overlay(self._read_content(overlay))) if overlay else component
        )

    async def _load_once(
        self, digest: str, read: Callable[[], bytes], manifest: Manifest | None
    ) -> tuple[CompiledComponent, Manifest]:
        async def load() -> tuple[CompiledComponent, Manifest]:
            component = CompiledComponent(self._services, digest, canonical_nans=self.uses_canonical_nans(digest))
            try:
                loaded_manifest = await component.load(read, manifest)
            except BaseException:
                del self._loading[digest]
                raise
            self._loaded[digest, None] = component
            return component, loaded_manifest

        if digest not in self._loading:
            self._loading[digest] = asyncio.create_task(load())
        return await asyncio.shield(self._loading[digest])

    def _read_content(self, digest: str) -> bytes:
        data = self._store.read_content(digest)
        if data is None or hashlib.sha256(data).hexdigest() != digest:
            raise Damaged(f"a revision's content {digest} is missing or corrupt; restore it from a backup")
        return data

    def close(self) -> None:
        for task in self._loading.values():
            task.cancel()
        for component in self._loaded.values():
            component.close()
