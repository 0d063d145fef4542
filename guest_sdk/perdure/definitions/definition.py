"""Resolves a declared class into its fields, constructor and methods, and rejects invalid definitions."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

from perdure._introspection.code import is_async_function
from perdure._introspection.object_graph import get_attributes
from perdure.codec import Codec, CodecError
from perdure.definitions import source
from perdure.definitions.annotations import collect_declared_attributes
from perdure.definitions.cron import Schedule, resolve_schedules
from perdure.definitions.declaration import HOOKS, Declaration, Mode
from perdure.definitions.fields import UNSET, Field, FieldKind, is_computed, resolve_field
from perdure.definitions.signature import REQUIRED, InvalidDefinition, Signature, require_codec
from perdure.definitions.webhook import WebhookRequest
from perdure.errors import DefinitionError


@dataclasses.dataclass(frozen=True)
class Method:
    doc: str
    signature: Signature
    result: Codec
    is_query: bool
    is_async: bool
    #: The codec of each item, if the method is a generator. `result` is then that of their list.
    item: Codec | None
    is_webhook: bool
    schedules: tuple[Schedule, ...]


class Definition:
    """One agent type. With `is_remote`, the class only describes a callee, so its state is not checked."""

    def __init__(self, declaration: Declaration, *, is_remote: bool = False) -> None:
        self.declaration = declaration
        self.cls = declaration.cls
        self.name = self.cls.__name__
        self.mode = declaration.mode
        self.warnings: list[str] = []
        self._location = source.Location(declaration.file, declaration.line)
        self._typed = self.mode is Mode.TYPED and not declaration.ephemeral and not is_remote
        with self._report_errors_at(self._location):
            self._check_class()
        self.fields = {field.name: field for field in self._resolve_fields()}
        self.constructor = self._resolve_constructor()
        self.methods = dict(self._resolve_methods())
        if self._typed:
            self._check_assignments()

    def list_fields(self, kind: FieldKind) -> list[Field]:
        return [field for field in self.fields.values() if field.kind is kind]

    def get_persistent_attributes(self, instance: object) -> dict[str, Any]:
        """Return the non-transient fields that have a value, followed by any undeclared attributes."""
        persistent = [field for field in self.fields.values() if field.kind is not FieldKind.TRANSIENT]
        values = {field.name: value for field in persistent if (value := field.get(instance)) is not UNSET}
        return values | {name: value for name, value in get_attributes(instance).items() if name not in self.fields}

    @contextlib.contextmanager
    def _report_errors_at(self, location: source.Location) -> Iterator[None]:
        try:
            yield
        except InvalidDefinition as error:
            raise DefinitionError(f"agent {self.name}: {error}", *location) from None

    def _add_warning(self, location: source.Location, text: str) -> None:
        self.warnings.append(f"{source.strip_mount_prefix(location.file)}:{location.line}: agent {self.name}: {text}")

    def _check_class(self) -> None:
        cls: Any = self.cls
        if cls.__new__ is not object.__new__:
            raise InvalidDefinition(
                "an agent cannot define __new__ or derive from a built-in type; use a field instead"
            )
        if inspect.isabstract(cls):
            raise InvalidDefinition(f"it does not implement {', '.join(sorted(cls.__abstractmethods__))}")
        options = vars(cls).get("__dataclass_params__")
        if getattr(options, "slots", False) and "__slots__" not in vars(cls):
            raise InvalidDefinition("@dataclass(slots=True) replaces the class; write @agent above it")
        if self.mode is Mode.BYTES and hasattr(cls, "migrate_snapshot"):
            self._add_warning(
                self._location, "migrate_snapshot never runs for bytes; use context.version in load_snapshot"
            )

    def _resolve_fields(self) -> Iterator[Field]:
        for name, (owner, annotation) in collect_declared_attributes(self.cls).items():
            if is_computed(self.cls, name):
                continue
            location = source.locate_field(owner, name, self._location)
            with self._report_errors_at(location):
                field = resolve_field(self.cls, name, owner, annotation, self._typed)
            is_restored = field.default or hasattr(self.cls, name) or hasattr(self.cls, "on_restore")
            if self._typed and field.kind is FieldKind.TRANSIENT and not is_restored:
                hint = "give it a default or set it in on_restore"
                self._add_warning(location, f"transient field {name!r} will be missing after a restore; {hint}")
            yield field

    def _find_owner(self, name: str) -> type:
        return next(owner for owner in self.cls.__mro__ if name in vars(owner))

    def _resolve_constructor(self) -> Signature:
        function = self.cls.__init__
        if not inspect.isfunction(function) or function.__module__ == "typing":
            return Signature(lambda self: None, self.cls)
        # A default factory may return different values, so its field is state and not part of the identity.
        factory_fields = [
            field.name
            for field in getattr(self.cls, "__dataclass_fields__", {}).values()
            if field.default_factory is not dataclasses.MISSING and function.__code__.co_filename == "<string>"
        ]
        with self._report_errors_at(source.locate_function(function, self._location)):
            if is_async_function(function):
                raise InvalidDefinition("__init__ cannot be async; move the waiting into a method")
            signature = Signature(function, self._find_owner("__init__"), skip=factory_fields)
            for parameter in signature.parameters.values():
                try:
                    if parameter.default is not REQUIRED:
                        parameter.codec.encode(parameter.default)
                except CodecError as error:
                    raise InvalidDefinition(
                        f"the default of {parameter.name!r} does not fit its type: {error}"
                    ) from None
        return signature

    def _resolve_methods(self) -> Iterator[tuple[str, Method]]:
        for name in dict.fromkeys(name for owner in reversed(self.cls.__mro__) for name in vars(owner)):
            member = inspect.getattr_static(self.cls, name)
            if name.startswith("_") or name in HOOKS or name in self.fields or not _is_method(member):
                continue
            with self._report_errors_at(source.locate_function(member, self._location)):
                method = self._resolve_method(name, member)
            yield name, method

    def _resolve_method(self, name: str, member: Any) -> Method:
        signature, description = Signature(member, self._find_owner(name)), f"the result of {name}"
        is_query, is_webhook = hasattr(member, "__perdure_query__"), hasattr(member, "__perdure_webhook__")
        if item_type := signature.resolve_item_type():
            if is_query or is_webhook:
                raise InvalidDefinition(f"{name} is a query or a webhook, so it cannot be a generator; return a list")
            item, is_async = require_codec(item_type.annotation, f"an item of {name}"), item_type.is_async
            result = require_codec(types.GenericAlias(list, item_type.annotation), description)
        else:
            item, is_async, result = None, is_async_function(member), signature.resolve_codec("return", description)
        if is_webhook:
            if [parameter.codec.classes for parameter in signature.parameters.values()] != [(WebhookRequest,)]:
                raise InvalidDefinition(f"a webhook has one parameter; write def {name}(self, request: WebhookRequest)")
            if is_query or self.declaration.ephemeral:
                raise InvalidDefinition(f"the webhook {name} cannot be a query, or a method of an ephemeral agent")
        schedules = resolve_schedules(name, member, signature)
        return Method(inspect.getdoc(member) or "", signature, result, is_query, is_async, item, is_webhook, schedules)

    def _check_assignments(self) -> None:
        reported = set()
        for name, location in source.find_assignments(self.cls):
            if name in self.fields or name in reported or is_computed(self.cls, name):
                continue
            reported.add(name)
            reason = f"self.{name} is assigned but not declared"
            hint = f"annotate it in the class as `{name}: TYPE`, or `{name}: Transient[TYPE]` to leave it out"
            if self.declaration.policy.kind != "disabled":
                raise DefinitionError(f"agent {self.name}: {reason}, so snapshots would lose it; {hint}", *location)
            self._add_warning(location, f"{reason}, so the agent cannot take a manual update; {hint}")


def _is_method(member: Any) -> bool:
    if isinstance(member, staticmethod | classmethod | type) or not callable(member):
        return False
    return inspect.isfunction(inspect.unwrap(member))


def resolve_definitions(declarations: Sequence[Declaration]) -> dict[str, Definition]:
    """Return the app's agent types by name. Raise DefinitionError for the first invalid one."""
    if not declarations:
        raise DefinitionError("the app defines no agent; decorate a class with @agent")
    definitions: dict[str, Definition] = {}
    for declaration in declarations:
        name = declaration.cls.__name__
        if name in definitions:
            first = definitions[name].declaration
            message = (
                f"agent {name} is already defined at {source.strip_mount_prefix(first.file)}:{first.line}; rename one"
            )
            raise DefinitionError(message, declaration.file, declaration.line)
        definitions[name] = Definition(declaration)
        if declaration.ephemeral and any(method.is_query for method in definitions[name].methods.values()):
            message = f"agent {name}: an ephemeral agent has no state for a query to read; remove @query"
            raise DefinitionError(message, declaration.file, declaration.line)
    source.clear_source_cache()
    return definitions
