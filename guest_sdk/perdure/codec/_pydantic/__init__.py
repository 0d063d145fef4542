"""The codec for pydantic models. This package imports pydantic, so it is loaded only for an app's first model.

A model has two forms. Callers send and receive pydantic's own JSON, which `wire` validates. Snapshots, operations and
activities use the form of `state`, which restores the same object and runs no validator.
"""

from types import NoneType
from typing import Any

from pydantic import BaseModel, RootModel

from .._core import MAX_DEPTH, Codec, Schema, Traversal, create_depth_error
from .._errors import CodecError, TooDeep, UnsupportedType
from .._untyped import to_json
from . import schemas, state, wire

_JSON_KINDS = frozenset({NoneType, bool, int, float, str, list, dict})


class Model(Codec):
    kinds = frozenset({dict})
    has_state_form = True

    def __init__(self, cls: type[BaseModel]) -> None:
        try:
            # Resolves forward references, and builds a deferred validator once instead of in each instance.
            if cls is not BaseModel:
                cls.model_rebuild(_parent_namespace_depth=0)
        except Exception as error:
            raise UnsupportedType(f"the model {cls.__name__} is incomplete: {str(error).splitlines()[0]}") from None
        self.cls = cls
        self.name = self.tag = cls.__name__
        self.classes = (cls,)
        #: The codecs of those fields whose annotation has one.
        self.fields: dict[str, Codec] = {}
        if issubclass(cls, RootModel) or cls.__pydantic_decorators__.model_serializers:
            self.kinds = _JSON_KINDS

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is dict and traversal.is_argument:
            return to_json(value)
        if not isinstance(value, self.cls):
            raise self.create_mismatch_error(value)
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        if not (traversal.state or traversal.exact):
            return (
                wire.dump_argument(self, value, is_identity=traversal.identity)
                if traversal.is_argument or traversal.identity or traversal.any_class
                else wire.dump_result(self, value)
            )
        # A field that fails under its annotation is tried again, which would double the work at each level.
        if failure := traversal.cached_failures.get(key := (self, id(value))):
            raise CodecError(*failure[1:])
        try:
            return state.write_model(
                self, value, depth, traversal if traversal.state else Traversal(state=True, exact=True)
            )
        except TooDeep:
            raise
        except CodecError as error:
            traversal.cached_failures[key] = value, error.reason, error.path
            raise

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        if depth >= MAX_DEPTH:
            raise create_depth_error()
        if traversal.state:
            return state.read_model(self, self.strip_tag(data), depth, traversal)
        if traversal.is_result:
            return wire.load_result(self, self.strip_tag(data), depth, traversal)
        return wire.validate_input(self, data)

    def accepts_tag(self, tag: str) -> bool:
        return tag == self.tag or tag in wire.CONTAINER_TAGS

    def is_likely_match(self, data: Any) -> bool:
        return wire.is_valid(self, data) or wire.has_matching_literals(self, data)

    def matches_shape(self, data: Any) -> bool:
        return wire.has_only_known_keys(self, data) and wire.is_valid(self, data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return schemas.build_model_schema(self.cls, definitions)
