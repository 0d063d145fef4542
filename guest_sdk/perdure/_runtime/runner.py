"""Runs one agent's constructor, invocations, queries and snapshots, independently of the WIT exports."""

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from perdure._introspection.field_access import list_exposed_values
from perdure._introspection.object_graph import get_attributes, list_differences
from perdure._operations.mutation_guard import MutationGuard
from perdure._patches import entropy, identity_hash, process_state
from perdure._runtime import bindings, current, event_loop, items, secret_tags
from perdure._runtime.context import RestoreContext, agent_id
from perdure.codec import CodecError, dumps, loads
from perdure.definitions import identity as identities
from perdure.definitions.definition import Definition, Method
from perdure.definitions.fields import UNSET, FieldKind
from perdure.definitions.signature import BadArguments
from perdure.errors import SnapshotError
from perdure.snapshots import lifecycle, typed
from perdure.snapshots.lifecycle import LiveAgent, SerializedSnapshot
from perdure.snapshots.modules import ModuleState
from perdure.snapshots.process import ProcessState


def _get_method(definition: Definition, name: str) -> Method:
    method = definition.methods.get(name)
    if method is None:
        raise BadArguments(
            f"{definition.name} has no method {name!r}; it has {', '.join(definition.methods) or 'none'}"
        )
    return method


def _parse_arguments(arguments: str) -> Any:
    try:
        return loads(arguments)
    except CodecError as error:
        raise BadArguments(f"arguments: {error}") from None


class Runner:
    def __init__(self, definitions: dict[str, Definition]) -> None:
        self.definitions = definitions
        self.module_state = ModuleState([definition.cls for definition in definitions.values()])
        self._agent: LiveAgent | None = None

    def _get_definition(self, name: str) -> Definition:
        if name not in self.definitions:
            raise BadArguments(f"there is no agent type {name!r}; the app has {', '.join(self.definitions)}")
        return self.definitions[name]

    def _get_agent(self) -> LiveAgent:
        if self._agent is None:
            raise RuntimeError("this instance holds no agent")
        return self._agent

    def identify(self, agent_type: str, arguments: str) -> str:
        return identities.compute_identity(self._get_definition(agent_type).constructor, _parse_arguments(arguments))

    def check(self, agent_type: str, method: str, arguments: str) -> None:
        _get_method(self._get_definition(agent_type), method).signature.decode(_parse_arguments(arguments))

    def create(self, agent_type: str, identity: str) -> None:
        definition = self._get_definition(agent_type)
        arguments = identities.decode_identity(definition.constructor, identity)
        process = ProcessState()
        instance = object.__new__(definition.cls)
        current.definition, current.instance = definition, instance
        definition.constructor.call(instance.__init__, arguments)
        # Use the field order of a restored agent, defaults included, since `vars` exposes it.
        for field in definition.fields.values():
            computed_on_use = field.kind is FieldKind.TRANSIENT and field.default is None
            if not computed_on_use and (value := field.get(instance)) is not UNSET:
                getattr(instance, "__dict__", {}).pop(field.name, None)
                field.set(instance, value)
        self._agent = LiveAgent(definition, instance, None, process)

    def discard_agent(self) -> None:
        self._agent = current.definition = current.instance = None

    def invoke(self, name: str, arguments: str) -> str:
        agent = self._agent or self._get_agent()
        method = _get_method(agent.definition, name)
        signature = method.signature
        values = signature.decode({} if arguments == "{}" else _parse_arguments(secret_tags.strip_tags(arguments)))
        result = signature.call(getattr(agent.instance, name), values)
        if type(result) is CoroutineType:
            result = event_loop.run_invocation(result)
        if method.item:
            return items.emit_items(result, method.item, f"{agent.definition.name}.{name}")
        try:
            encoded = method.result.encode(result)
        except CodecError as error:
            reason = f"{agent.definition.name}.{name} returned a value that does not fit its annotation"
            raise TypeError(f"{reason}: {error.prepend_name('result')}") from None
        return bindings.prepare_payload(dumps(encoded), "the result")

    def save(self) -> SerializedSnapshot:
        with identity_hash.discard_new_numbers():
            return lifecycle.save_agent(self._get_agent(), self.module_state)

    def load(self, agent_type: str, identity: str, snapshot: SerializedSnapshot) -> None:
        definition = self._get_definition(agent_type)
        arguments = identities.decode_identity(definition.constructor, identity)
        self._agent = lifecycle.load_agent(definition, snapshot, RestoreContext(tuple(arguments.values()), agent_id()))
        current.definition, current.instance = definition, self._agent.instance

    def inspect(self) -> str:
        if self._agent is None:
            return "null"
        with identity_hash.discard_new_numbers():
            state = typed.get_readable_state(
                self._agent.definition, self._agent.instance, self.module_state.list_changes()
            )
        return bindings.prepare_payload(dumps(state), "the state")

    def _get_plain_arguments(self, method: str, arguments: str) -> dict[str, object]:
        """Return the arguments whose values are known without running a decoder, which may be the app's code."""
        signature = _get_method(self._get_agent().definition, method).signature
        return signature.select_plain_arguments(_parse_arguments(secret_tags.strip_tags(arguments)))

    def watch_for_changes(self, method: str, arguments: str) -> Callable[[], bool]:
        """Return a function that reports whether a call of `method` has changed any state since.

        The host discards an instance that a query changed.
        """
        agent, loop = current.instance, event_loop.get_running_loop()
        fields, process_change_count = get_attributes(agent), process_state.change_count
        with identity_hash.discard_new_numbers():
            values = list_exposed_values(agent, fields, method, lambda: self._get_plain_arguments(method, arguments))
            # As arguments, values count as changed if they hold an iterator or an open file, which cannot be compared.
            guard = MutationGuard(
                getattr(type(agent), method),
                agent,
                fields.values() if values is None else values,
                captures_fields=values is None,
            )
        checkpoint = entropy.Checkpoint()
        activity = loop and loop.get_activity_counts()

        def has_changed() -> bool:
            try:
                self.module_state.check_unchanged()
            except SnapshotError:
                return True
            if (
                checkpoint.get_changes()
                or activity != (loop and loop.get_activity_counts())
                or process_change_count != process_state.change_count
            ):
                return True
            return bool(guard.find_side_effect() or next(list_differences(fields, get_attributes(agent)), None))

        return has_changed
