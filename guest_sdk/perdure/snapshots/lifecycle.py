"""The steps of a save and of a load, and the calls to the agent's hooks."""

import dataclasses
import json
import os
from types import CoroutineType
from typing import Any

from perdure._introspection.object_graph import get_attributes
from perdure._patches import entropy
from perdure._runtime import current, event_loop, secret_tags
from perdure._runtime.context import Principal, RestoreContext
from perdure._runtime.context import principal as get_principal
from perdure.definitions.declaration import Mode
from perdure.definitions.definition import Definition
from perdure.definitions.fields import FieldKind
from perdure.errors import SnapshotError
from perdure.snapshots import databases, files, hash_order, payload, process, typed
from perdure.snapshots.modules import ModuleState
from perdure.snapshots.parts import LoadedSnapshot, MultipartSnapshot, require_bytes


@dataclasses.dataclass(slots=True)
class LiveAgent:
    """A running agent, with the creator and the initial process state that its snapshots need."""

    definition: Definition
    instance: Any
    #: None unless it was restored. While a snapshot is saved, the host reports the creator as the principal.
    principal: Principal | None
    process: process.ProcessState

    def get_creator(self) -> Principal:
        return self.principal or get_principal()


@dataclasses.dataclass(frozen=True)
class SerializedSnapshot:
    mime_type: str
    runtime: str
    chunks: list[bytes]
    """The payload. A load pops it from the list, to free it before the loader builds its own copy."""


def _call_hook(hook: Any, *arguments: object) -> Any:
    result = hook(*arguments)
    return event_loop.run_coroutine(result) if type(result) is CoroutineType else result


def _list_transient_values(definition: Definition, instance: object) -> list[object]:
    attributes = get_attributes(instance)
    return [attributes.get(field.name) for field in definition.list_fields(FieldKind.TRANSIENT)]


def save_agent(agent: LiveAgent, module_state: ModuleState) -> SerializedSnapshot:
    definition = agent.definition
    if definition.declaration.ephemeral:
        raise SnapshotError(f"{definition.name} is ephemeral, and takes no snapshots")
    runtime: dict[str, Any] = {
        "mode": definition.mode.value,
        "version": definition.declaration.version,
        "random": entropy.capture_state(),
        "secret_tags": secret_tags.tags,
        "process": agent.process.get_changes(),
        "order": hash_order.capture_order(definition.get_persistent_attributes(agent.instance).values()),
    }
    if definition.mode is Mode.TYPED:
        runtime["untagged_types"] = typed.list_untagged_types(definition)
    if hasattr(definition.cls, "on_restore"):
        runtime["transient_order"] = hash_order.capture_order(_list_transient_values(definition, agent.instance))
    try:
        if definition.mode is Mode.BYTES:
            data = require_bytes(_run_saver(agent.instance.save_snapshot), "the result of save_snapshot")
            mime_type, chunks = payload.BYTES, payload.write_bytes(agent.get_creator(), data)
        else:
            seen = module_state.check_unchanged() if definition.mode is Mode.TYPED else {}
            contents = _collect_contents(agent, seen, runtime)
            runtime["databases"] = databases.save_databases(definition, agent.instance, contents, seen)
            mime_type, chunks = payload.write_contents(contents, force_multipart=definition.mode is Mode.MULTIPART)
        files.reject_unflushed_files()
    finally:
        entropy.restore_state(runtime["random"])
    return SerializedSnapshot(mime_type, json.dumps(runtime), chunks)


def _collect_contents(agent: LiveAgent, seen: dict[int, str], runtime: dict[str, Any]) -> payload.Contents:
    databases.reject_cursors(agent.definition, agent.instance)
    if agent.definition.mode is Mode.TYPED:
        return payload.Contents(agent.get_creator(), typed.encode_state(agent.definition, agent.instance, seen))
    snapshot = _run_saver(agent.instance.save_snapshot_parts)
    if not isinstance(snapshot, MultipartSnapshot):
        raise SnapshotError(f"save_snapshot_parts must return a MultipartSnapshot, not {type(snapshot).__name__}")
    runtime["state_class"] = type(snapshot.state).__name__
    return payload.Contents(agent.get_creator(), snapshot._get_json_state(), dict(snapshot.parts))


def _run_saver(hook: Any) -> object:
    before = current.capture_fields()
    try:
        return _call_hook(hook)
    finally:
        if name := before.find_difference(current.capture_fields()):
            # Replay would not make this change. An exit undoes it, since the host then recovers the agent.
            raise SystemExit(f"{hook.__name__} changed {name}; a save hook may change only Transient fields")


def load_agent(definition: Definition, saved: SerializedSnapshot, context: RestoreContext) -> LiveAgent:
    if definition.declaration.ephemeral:
        raise SnapshotError(f"{definition.name} is ephemeral, and loads no snapshots")
    runtime = json.loads(saved.runtime or "{}")
    saved_mode = _detect_mode(definition, saved.mime_type, runtime.get("mode"))
    is_converted = saved_mode is not definition.mode
    if is_converted and not hasattr(definition.cls, "convert_snapshot"):
        raise SnapshotError(
            f"a {saved_mode.value} snapshot cannot be loaded by {definition.name}, which uses {definition.mode.value} "
            "snapshots; define the class method convert_snapshot(cls, snapshot, context) to build the agent from it"
        )
    version = definition.declaration.version
    context = dataclasses.replace(context, version=runtime.get("version", version))
    settings = runtime.get("databases", {})
    initial, checkpoint = process.ProcessState(), entropy.Checkpoint()
    process.apply_changes(runtime.get("process", {}))
    if saved_mode is Mode.BYTES:
        principal, data = payload.read_bytes(saved.chunks.pop())
        secret_tags.restore_tags(runtime.get("secret_tags"))
        context = dataclasses.replace(context, principal=principal)
        loader = definition.cls.convert_snapshot if is_converted else definition.cls.load_snapshot
        instance = _run_loader(definition, loader, data, context)
    else:
        contents = payload.read_contents(saved.mime_type, saved.chunks.pop())
        contents.state = secret_tags.restore_tags(runtime.get("secret_tags"), contents.state)
        context = dataclasses.replace(context, principal=contents.principal)
        databases.check_inventory(definition, contents, settings, strict=context.version == version)
        if is_converted:
            snapshot = LoadedSnapshot(contents.state, contents.parts)
            instance = _run_loader(definition, definition.cls.convert_snapshot, snapshot, context)
        else:
            if context.version == version:
                typed.check_widened_types(definition, runtime.get("untagged_types", {}))
            instance = _create_instance(definition, contents, context, runtime.get("state_class"))
        databases.restore_databases(definition, instance, contents, settings)
    hash_order.restore_order(definition.get_persistent_attributes(instance).values(), runtime.get("order", {}))
    if hasattr(definition.cls, "on_restore"):
        _call_hook(instance.on_restore, context)
        hash_order.restore_order(_list_transient_values(definition, instance), runtime.get("transient_order", {}))
    if context.version == version:
        databases.check_callbacks(definition, instance, settings)
    if checkpoint.get_changes() or is_converted:
        # The host must know that loading used randomness, and it cannot see the generator. It then saves the loaded
        # state as the baseline, which also lets a later revision omit convert_snapshot.
        os.urandom(1)
    if "random" in runtime:
        entropy.restore_state(runtime["random"])
    return LiveAgent(definition, instance, context.principal, initial)


def _detect_mode(definition: Definition, mime_type: str, recorded: str | None) -> Mode:
    if mime_type == payload.BYTES:
        mode = Mode.BYTES
    elif mime_type == payload.JSON:
        mode = Mode.TYPED
    elif mime_type.startswith("multipart/"):
        # Typed state with a database image is multipart too.
        with_images = definition.mode is Mode.TYPED and definition.list_fields(FieldKind.DATABASE)
        mode = Mode(recorded) if recorded else Mode.TYPED if with_images else Mode.MULTIPART
    else:
        raise SnapshotError(f"a snapshot cannot have the MIME type {mime_type!r}")
    return mode


def _create_instance(
    definition: Definition, contents: payload.Contents, context: RestoreContext, state_class: str | None
) -> Any:
    if definition.mode is Mode.TYPED and contents.parts:
        raise SnapshotError(f"a typed snapshot cannot have the part {min(contents.parts)!r}")
    state, is_same_version = contents.state, context.version == definition.declaration.version
    if not is_same_version and hasattr(definition.cls, "migrate_snapshot"):
        state = _call_hook(definition.cls.migrate_snapshot, state, context.version)
        if state is None and contents.state is not None:
            raise SnapshotError("migrate_snapshot returned None; return the new state")
    if definition.mode is Mode.TYPED:
        return typed.decode_state(definition, state, strict=is_same_version)
    snapshot = LoadedSnapshot(state, contents.parts, state_class if is_same_version else None)
    return _run_loader(definition, definition.cls.load_snapshot_parts, snapshot, context)


def _run_loader(definition: Definition, hook: Any, saved: object, context: RestoreContext) -> Any:
    instance = _call_hook(hook, saved, context)
    if type(instance) is not definition.cls:
        raise SnapshotError(f"{hook.__name__} must return a {definition.name}, not {type(instance).__name__}")
    return instance
