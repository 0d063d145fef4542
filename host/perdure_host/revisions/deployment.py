"""Creates a revision. All of its content is on disk before its record is."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from ..build import Built, find_built
from ..errors import InvalidRequest, TooLarge
from ..files import InitialFile, Tree, refuse_hidden
from ..hostcalls.services import Services
from ..settings import format_limit_error
from .activities import RevisionActivities
from .catalog import Catalog, Revision, RevisionRecord
from .identities import check_identities
from .manifest import Manifest

#: For each initial file: its path in the guest, its content, and whether the guest may change it.
Files = list[tuple[str, bytes, bool]]


class Deployed(NamedTuple):
    revision: Revision
    new: bool


class Deployment:
    """One deployment. If `env` or `files` is None, the new revision keeps that of its predecessor.

    Without `allow_overlay`, a revision of the same source that has an overlay is superseded by the full build.
    """

    def __init__(
        self,
        services: Services,
        catalog: Catalog,
        activities: RevisionActivities,
        source: str,
        env: dict[str, str] | None,
        files: Files | None,
        *,
        allow_overlay: bool,
    ) -> None:
        self._allow_overlay = allow_overlay
        self._services = services
        self._catalog = catalog
        self._activities = activities
        self._source = source
        self._env = env
        self._contents: dict[str, bytes] = {}
        self._identities_checked = False
        self._files: list[InitialFile] | None = None
        if invalid_names := [
            name for name, value in (env or {}).items() if not name or "=" in name or "\0" in name + value
        ]:
            raise InvalidRequest(f"{invalid_names[0]!r} cannot be an environment variable")
        if files is not None:
            self._files = [
                InitialFile(path, bytes.fromhex(self._add_content(data)), len(data), writable)
                for path, data, writable in sorted(files)
            ]
            # Installing reads no content, and rejects files that no agent could start with.
            tree = Tree(services.settings.max_files_bytes, lambda: 0, catalog.read_file)
            catalog.install_files(tree, self._files)
            tree.close()
            if (size := tree.used_bytes) > tree.quota_bytes:
                raise TooLarge(
                    format_limit_error("the tree of initial files", size, "max_files_bytes", tree.quota_bytes)
                )

    def _add_content(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        self._contents[digest] = data
        return digest

    def _find_current(self) -> Revision | None:
        current = self._catalog.find_current(self._source)
        return current if current and (self._allow_overlay or not current.record.overlay) else None

    async def deploy_current(self) -> Deployed | None:
        """Deploys the content of the source's current revision. Returns None if the source has none."""
        current = self._find_current()
        return None if current is None else await self._check_and_create(current.record, is_current=True)

    async def deploy_component(self, component: bytes | None) -> Deployed | None:
        """Deploys the source. Returns None if `component` is None and the source is neither deployed nor cached."""
        if deployed := await self.deploy_current():
            return deployed
        if built := find_built(self._source, self._services.settings.cache_dir):
            return await self.deploy_built(built)
        if component is None:
            return None
        built = Built(hashlib.sha256(component).hexdigest(), component)
        # These bytes are untrusted, so nothing is stored until they are validated.
        await self._catalog.validate_component(built, None)
        return await self.deploy_built(built)

    async def deploy_built(self, built: Built) -> Deployed:
        if deployed := await self.deploy_current():
            return deployed
        store_future = self._store_contents({built.digest: built.data})
        try:
            manifest = await self._catalog.validate_component(built, None)
        finally:
            await store_future
        return await self._deploy_validated(built, None, manifest)

    async def deploy_overlay(self, interpreter: Built, overlay: bytes, manifest: Manifest) -> Deployed:
        """`manifest` is the result of `Catalog.validate_component` for `interpreter` and `overlay`."""
        if not self._services.store.has_content(interpreter.digest):
            await self._store_contents({interpreter.digest: interpreter.data})
        return await self._deploy_validated(interpreter, self._add_content(overlay), manifest)

    async def _deploy_validated(self, built: Built, overlay_digest: str | None, manifest: Manifest) -> Deployed:
        template = RevisionRecord(0, self._source, built.digest, {}, [], manifest, overlay_digest)
        contents: dict[str, bytes | memoryview] = {built.digest: built.data, **self._contents}
        deployed = await self._check_and_create(template, is_current=False)
        # `gc` may have deleted the same content, for an earlier revision, before this one was recorded.
        has_content = self._services.store.has_content
        await self._store_contents({digest: data for digest, data in contents.items() if not has_content(digest)})
        return deployed

    async def _check_and_create(self, template: RevisionRecord, *, is_current: bool) -> Deployed:
        if template.manifest.activities:
            await self._activities.check_deployment(template, is_current=is_current)
        return await self._create_revision(template)

    def _store_contents(self, contents: Mapping[str, bytes | memoryview]) -> asyncio.Future[None]:
        """Starts to write `contents` on a thread, since syncing a component takes longer than loading it."""

        def write_contents() -> None:
            for digest, data in contents.items():
                self._services.store.put_content(digest, data)

        return asyncio.get_running_loop().run_in_executor(None, write_contents)

    async def _create_revision(self, template: RevisionRecord) -> Deployed:
        """Stores `template` with the current time, environment and files, unless the current revision equals it."""
        current = self._find_current()
        predecessor = current or self._catalog.find_predecessor(template.manifest)
        env = (predecessor.record.env if predecessor else {}) if self._env is None else self._env
        files = (predecessor.record.files if predecessor else []) if self._files is None else self._files
        refuse_hidden(files, template.manifest.mounts)
        if current and (current.record.env, current.record.files) == (env, files):
            return Deployed(current, new=False)
        if not current and not self._identities_checked:
            await check_identities(self._services.store, self._catalog, template)
            self._identities_checked = True
            return await self._create_revision(template)
        if self._contents:
            await self._store_contents(self._contents)
            self._contents = {}
            # Another deployment may have finished meanwhile.
            return await self._create_revision(template)
        now = self._services.clock.now()
        canonical_nans = self._catalog.uses_canonical_nans(template.component)
        record = RevisionRecord(
            now, template.source, template.component, env, files, template.manifest, template.overlay, canonical_nans
        )
        return Deployed(self._catalog.add(record), new=True)
