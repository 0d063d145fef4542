"""The component's export: `Guest` adapts the runner to the WIT contract.

An app's entry module imports this one first, then the app, and then calls `seal`. No exception may
propagate from an export except `Err`: any other would trap without a cause.
"""

import gc
import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import perdure
from perdure._activities.declaration import describe_activities, validate_activities
from perdure._activities.started import run_and_join
from perdure._introspection import memory
from perdure._introspection.object_graph import get_attributes
from perdure._messaging import completion, futures, remote
from perdure._operations import durable
from perdure._patches import adapters, caches, entropy, identity_hash, imports, process_state, syscalls
from perdure._runtime import bindings, bundle, current, event_loop, host_calls, query_databases, tracing, warm_up
from perdure._runtime.failures import create_failure, sanitize_text, summarize_error
from perdure._runtime.open_files import detach_open_files
from perdure._runtime.runner import Runner
from perdure.codec import CodecError, DroppedField, dumps
from perdure.definitions.declaration import declarations
from perdure.definitions.definition import Definition, resolve_definitions
from perdure.definitions.manifest import build_manifest
from perdure.definitions.signature import BadArguments
from perdure.errors import SnapshotError
from perdure.snapshots import process
from perdure.snapshots.lifecycle import SerializedSnapshot

_OUTPUT_STREAMS = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
_runner: Runner | None = None
_manifest: dict[str, Any] | None = None


def seal() -> None:
    """Validate the app's definitions and capture the state of its modules. Raise DefinitionError for an invalid one."""
    global _runner, _manifest
    definitions = resolve_definitions(declarations)
    durable.validate_operations()
    validate_activities()
    remote.definitions.update({definition.cls: definition for definition in definitions.values()})
    # Otherwise the app is an overlay, which each instance imports.
    if is_build := not bundle.get_archive():
        detach_open_files()
        # Generating a schema may import modules, and the host mounts the archive only after it has read the manifest.
        _manifest = _describe_app(definitions)
    _runner = Runner(definitions)
    bundle.create_archive()
    _flush_output()
    identity_hash.finish_build()
    entropy.finish_build()
    process.finish_build()
    current.is_sealed = True
    # The garbage collector then skips the objects from the build, so an instance never touches those pages.
    gc.collect()
    if is_build and memory.IS_AVAILABLE:
        warm_up.immortalize_objects()
        gc.freeze()
        warm_up.run_sample_agent(_runner, Guest())
        gc.collect()
    gc.freeze()


def _describe_app(definitions: dict[str, Definition]) -> dict[str, Any]:
    return build_manifest(definitions.values(), []) | {"activities": describe_activities()}


def _get_runner() -> Runner:
    if _runner is None:
        raise RuntimeError("the entry module must call perdure.component.seal() after it imports the app")
    return _runner


def _track_module(module: ModuleType) -> None:
    if _runner is not None:
        _runner.module_state.add_module(module)


def _flush_output() -> None:
    for stream in _OUTPUT_STREAMS:
        try:  # noqa: SIM105 - `suppress` would cost more than the rest of a small invocation.
            stream.flush()
        except OSError, ValueError:
            pass


def _abort_if_fatal(error: BaseException) -> None:
    if isinstance(error, MemoryError):
        bindings.context.abort(bindings.context.AbortCause_OutOfMemory())
    if isinstance(error, SystemExit):
        _flush_output()
        status = "0" if error.code is None else sanitize_text(str(error.code))
        bindings.context.abort(bindings.context.AbortCause_Exit(status))


def _raise_failure(error: BaseException) -> NoReturn:
    _abort_if_fatal(error)
    raise bindings.Err(bindings.guest.Failure(*create_failure(error))) from None


def _call_with_text_error[T](action: Callable[[], T]) -> T:
    try:
        return action()
    except (BadArguments, CodecError, SnapshotError) as error:
        raise bindings.Err(sanitize_text(str(error))) from None
    except BaseException as error:
        _abort_if_fatal(error)
        raise bindings.Err(summarize_error(error)) from None
    finally:
        _flush_output()


def _run_query(method: str, arguments: str) -> None:
    """Answer a query. One with no `method` asks for the state, whose encoding may run the app's code."""
    runner = _get_runner()
    has_changed = runner.watch_for_changes(method, arguments) if method else lambda: True
    outcome: bindings.Ok[str] | bindings.Err[tuple[str, str, str]]
    invocation_state, completion.invocation_state = completion.invocation_state, completion.InvocationState()
    try:
        fields = () if current.instance is None else get_attributes(current.instance).values()
        with event_loop.pause_loop(), query_databases.keep_temporary_data_in_memory(fields):
            outcome = bindings.Ok(runner.invoke(method, arguments) if method else runner.inspect())
    except BaseException as error:
        _abort_if_fatal(error)
        outcome = bindings.Err(create_failure(error))
    completion.invocation_state = invocation_state
    _flush_output()
    bindings.calls.answer(outcome, has_changed())


class Guest:
    """Implements the `guest` interface of the WIT contract. An entry module exports this class."""

    def describe(self) -> str:
        return dumps((_manifest or _describe_app(_get_runner().definitions)) | {"mounts": bundle.get_mounts()})

    def bundle(self) -> None:
        bindings.send_data(bundle.get_archive())

    def identify(self, agent_type: str, arguments: str) -> str:
        return _call_with_text_error(lambda: _get_runner().identify(agent_type, arguments))

    def check(self, agent_type: str, method: str, arguments: str) -> None:
        _call_with_text_error(lambda: _get_runner().check(agent_type, method, arguments))

    def check_promise(self, value_type: str, value: str) -> None:
        _call_with_text_error(lambda: futures.check_promise(value_type, value))

    def create(self, agent_type: str, identity: str) -> None:
        try:
            run_and_join(_get_runner().create, agent_type, identity)
        except BaseException as error:
            _raise_failure(error)
        finally:
            _flush_output()

    def invoke(self, method: str, arguments: str) -> str:
        entropy.begin_invocation()
        completion.invocation_state = completion.InvocationState()
        try:
            return run_and_join((_runner or _get_runner()).invoke, method, arguments)
        except BaseException as error:
            _raise_failure(error)
        finally:
            _flush_output()

    def query(self, method: str, arguments: str) -> None:
        _run_query(method, arguments)

    def save(self) -> bindings.guest.Snapshot:
        saved = _call_with_text_error(lambda: _get_runner().save())
        for chunk in saved.chunks:
            bindings.send_data(chunk)
        return bindings.guest.Snapshot(saved.mime_type, saved.runtime)

    def load(self, agent_type: str, identity: str, snapshot: bindings.guest.Snapshot) -> None:
        def load_snapshot() -> None:
            serialized = SerializedSnapshot(snapshot.mime_type, snapshot.runtime, [bindings.receive_data()])
            try:
                _get_runner().load(agent_type, identity, serialized)
            except SnapshotError as error:
                if isinstance(error.__cause__ or error.__context__, DroppedField):
                    bindings.context.report_dropped_field()
                raise

        _call_with_text_error(load_snapshot)

    def inspect(self) -> str:
        try:
            return _get_runner().inspect()
        except BaseException as error:
            _abort_if_fatal(error)
            return dumps({"error": summarize_error(error)})

    def trace_locations(self) -> None:
        tracing.trace_locations()


if bindings.IS_WASM_GUEST:
    syscalls.install_patches()
    for _stream in _OUTPUT_STREAMS:
        _stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    entropy.install_patches()
    identity_hash.install_patches()
    caches.install_patches()
    process_state.install_patches()
    adapters.install_patches()
    event_loop.install_patches()
    host_calls.install_patches(_run_query, event_loop.cancel_invocation_tasks)
    imports.install_patches(_track_module)
    # The package loads its names lazily, which would otherwise happen again in each instance.
    for _name in dir(perdure):
        getattr(perdure, _name)
