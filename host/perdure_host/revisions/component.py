"""A loaded component: its program, its bundled files, and its validators."""

import asyncio
import contextlib
import io
import zipfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, BinaryIO

from .. import wasm
from ..build.cache import open_entry
from ..disk import write_checksummed
from ..errors import InvalidRequest, StorageError, Trap
from ..files import Bundle, Descriptor
from ..hostcalls.services import Services
from ..hostcalls.session import Session
from ..hostcalls.transfer_buffer import TransferBuffer
from ..storage.committer import Committer
from ..storage.journal import Journal
from . import programs
from .manifest import Manifest, parse_manifest

GUEST = "perdure:agent/guest@1#"
_MAX_BUNDLE_BYTES = 1 << 30
_MAX_CONCURRENT_VALIDATIONS = 4


class _OverlayBundle(Bundle):
    """The directories of an overlay, in addition to those of its interpreter."""

    def __init__(self, base: Bundle, overlay: bytes) -> None:
        names = zipfile.ZipFile(io.BytesIO(overlay)).namelist()
        super().__init__(lambda: io.BytesIO(overlay), sorted({"/" + name.partition("/")[0] for name in names}))
        self._base = base

    def open_mounts(self) -> list[tuple[Descriptor, str]]:
        return [*self._base.open_mounts(), *super().open_mounts()]


class CompiledComponent:
    """A component that revisions share. Its validator instances run the exports that need no agent."""

    def __init__(self, services: Services, digest: str, *, canonical_nans: bool) -> None:
        self._services = services
        self._digest = digest
        self._canonical_nans = canonical_nans
        self._directory = services.settings.cache_dir / "compiled"
        self._idle_validators: list[tuple[Session, wasm.Instance]] = []
        # Without a limit, one validation that yields at an epoch tick would make each later one start an instance.
        self._validation_slots = asyncio.Semaphore(_MAX_CONCURRENT_VALIDATIONS)
        self._archive: BinaryIO = io.BytesIO()
        self.bundle = Bundle(lambda: self._archive, [])
        self.program: wasm.Program

    async def load(self, read: Callable[[], bytes], manifest: Manifest | None) -> Manifest:
        """Loads the component and returns its manifest. `read` returns its bytes, and is called on a cache miss."""
        settings, on_progress = self._services.settings, self._services.on_progress
        try:
            self.program = await programs.load_program(
                self._directory / self._digest, read, settings.compiler, self._canonical_nans, on_progress
            )
            manifest = manifest or await self.read_manifest()
            if manifest.mounts:
                self._archive = await self._open_bundle(self._directory / f"{self._digest}.zip", read)
        except OSError as error:
            raise StorageError(f"the cache {self._directory} cannot be used ({error}); set PERDURE_CACHE") from None
        self.bundle = Bundle(lambda: self._archive, manifest.mounts)
        return manifest

    def with_overlay(self, overlay: bytes) -> CompiledComponent:
        component = CompiledComponent(self._services, self._digest, canonical_nans=self._canonical_nans)
        component.program, component.bundle = self.program, _OverlayBundle(self.bundle, overlay)
        return component

    async def read_manifest(self) -> Manifest:
        async with self._open_validator() as (_, instance):
            return parse_manifest(await instance.call(GUEST + "describe"))

    async def _open_bundle(self, path: Path, read: Callable[[], bytes]) -> BinaryIO:
        if entry := open_entry(path):
            return entry.file

        from ..build.library_archive import merge_library_archive

        async with self._open_validator() as (session, instance):
            session.transfer = TransferBuffer(_MAX_BUNDLE_BYTES, hashed=False)
            await instance.call(GUEST + "bundle")
            guest_archive = b"".join(session.transfer.take_payload().chunks)
        write_checksummed(path, await asyncio.to_thread(merge_library_archive, bytes(read()), guest_archive))
        return path.open("rb")

    async def call_validator(self, function: str, *arguments: str) -> Any:
        """Calls `identify`, `check` or `check-promise`. Raises the guest's error as InvalidRequest."""
        async with self._validation_slots:
            return await self._call_validator(function, *arguments)

    async def _call_validator(self, function: str, *arguments: str) -> Any:
        session, instance = validator = (
            self._idle_validators.pop() if self._idle_validators else await self._create_validator()
        )
        session.reset_cpu_timer()
        try:
            case, value = await instance.call(GUEST + function, *arguments)
        except BaseException as error:
            _close_validator(validator)
            if isinstance(error, Trap):
                raise InvalidRequest(f"the arguments cannot be checked: {error}") from None
            raise
        # Memory never shrinks, so an instance that has received large arguments is not reused.
        if len(arguments[-1]) < 4 << 20:
            self._idle_validators.append(validator)
        else:
            _close_validator(validator)
        if case == "err":
            raise InvalidRequest(value)
        return value

    @contextlib.asynccontextmanager
    async def _open_validator(self) -> AsyncIterator[tuple[Session, wasm.Instance]]:
        validator = await self._create_validator()
        try:
            yield validator
        finally:
            _close_validator(validator)

    async def _create_validator(self) -> tuple[Session, wasm.Instance]:
        services = self._services
        session = Session(
            services,
            Journal(Committer(services.store), ""),
            None,
            {},
            self.bundle,
            read_only="its arguments are checked",
        )
        validator = session, wasm.Instance(self.program, session, services.settings.max_memory_bytes)
        try:
            await validator[1].start()
        except BaseException:
            _close_validator(validator)
            raise
        return validator

    def close_idle_validators(self) -> None:
        """Frees the instances that are cached for `call_validator`, and the program's spare memories."""
        while self._idle_validators:
            _close_validator(self._idle_validators.pop())
        if hasattr(self, "program"):
            self.program.discard_spare_memories()

    def close(self) -> None:
        self.close_idle_validators()
        self.bundle.close()
        self._archive.close()


def _close_validator(validator: tuple[Session, wasm.Instance]) -> None:
    validator[1].close()
    validator[0].close()
