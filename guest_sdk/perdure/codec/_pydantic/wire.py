"""A model as an argument or a result: pydantic's own JSON, under pydantic's own validation."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel, TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from .._core import Traversal
from .._errors import CodecError
from .._scalars import SCALAR_TAGS, Literals
from .._tags import MAPPING_TAGS, SEQUENCE_TAGS, VALUE, escape_keys, get_tag, unescape_keys
from .._text import dumps
from .._untyped import UNTYPED
from .dynamic import SECRET_CLASSES

if TYPE_CHECKING:
    from . import Model

CONTAINER_TAGS = SEQUENCE_TAGS | MAPPING_TAGS


def call_pydantic[T](model: Model, function: Callable[[], T]) -> T:
    """Call `function`, which runs the app's validators or serializers. Raise its failure as CodecError."""
    try:
        return function()
    except ValidationError as error:
        # The input is left out, since it may be a secret.
        first, *others = error.errors(include_url=False, include_input=False)
        failure = CodecError(first["msg"] + (f" (and {len(others)} more errors in {model.name})" if others else ""))
        for part in reversed(first["loc"]):
            failure.prepend_name(part[:80]) if isinstance(part, str) else failure.prepend_key(part)
        raise failure from None
    except CodecError, RecursionError, MemoryError:
        raise
    except Exception as error:
        raise CodecError(f"{model.name} refused the value: {type(error).__name__}: {error}") from error


def _escape_json(data: Any) -> Any:
    """Return pydantic's JSON with each object escaped that would be taken for a tag."""
    if type(data) is dict:
        return escape_keys({key: _escape_json(item) for key, item in data.items()})
    return [_escape_json(item) for item in data] if type(data) is list else data


def _remove_tags(data: Any) -> Any:
    """Return JSON for pydantic. A caller that knows no annotations tags values such as a date."""
    if type(data) is list:
        return [_remove_tags(item) for item in data]
    if type(data) is not dict:
        return data
    if (tag := get_tag(data)) is None:
        return {key: _remove_tags(item) for key, item in unescape_keys(data).items()}
    if tag in SCALAR_TAGS:
        return to_jsonable_python(UNTYPED.decode(data), inf_nan_mode="strings") if tag != "float" else data[VALUE]
    inner = data[VALUE]
    if tag in MAPPING_TAGS and type(inner) is list:
        keys = [_remove_tags(key) for key, _ in inner]
        return {
            key if type(key) is str else dumps(key): _remove_tags(item)
            for key, (_, item) in zip(keys, inner, strict=True)
        }
    return _remove_tags(inner)


def _dump_json(model: Model, value: BaseModel, **options: Any) -> Any:
    """Serialize `value` as the annotated class, so that a subclass's further fields are left out."""
    cls = type(value) if model.cls is BaseModel else model.cls
    # `to_json` would write an infinite float or a NaN as null.
    serialize = functools.partial(cls.__pydantic_serializer__.to_python, value, mode="json", warnings=False, **options)
    return call_pydantic(model, lambda: json.loads(to_json(serialize(), inf_nan_mode="strings")))


def _validate_json(model: Model, data: Any, **options: Any) -> Any:
    return call_pydantic(model, lambda: model.cls.model_validate_json(dumps(data), **options))


def validate_input(model: Model, data: Any) -> Any:
    """Validate a caller's JSON. Under the model's own tag, fields may be given by name instead of by alias."""
    options = {"by_alias": True, "by_name": True} if get_tag(data) == model.tag else {}
    model.strip_tag(data)
    return _validate_json(model, call_pydantic(model, lambda: _remove_tags(data)), **options)


def is_valid(model: Model, data: Any) -> bool:
    try:
        validate_input(model, data)
    except CodecError:
        return False
    return True


@functools.cache
def _list_input_keys(cls: type[BaseModel]) -> set[str | int]:
    keys: set[str | int] = set(cls.model_fields)
    for field in cls.model_fields.values():
        alias = field.validation_alias
        for choice in alias.choices if isinstance(alias, AliasChoices) else filter(None, [alias]):
            keys.add(choice.path[0] if isinstance(choice, AliasPath) else choice)
    return keys


def has_only_known_keys(model: Model, data: Any) -> bool:
    cls = model.cls
    is_open = issubclass(cls, RootModel) or cls.model_config.get("extra") == "allow"
    return is_open or type(data) is not dict or _list_input_keys(cls).issuperset(data)


def has_matching_literals(model: Model, data: Any) -> bool:
    """Return whether the model has a `Literal` field, and `data` has the right value for each."""
    literals = {name: codec for name, codec in model.fields.items() if isinstance(codec, Literals)}
    return (
        bool(literals)
        and type(data) is dict
        and all(name in data and codec.accepts_json_kind(data[name]) for name, codec in literals.items())
    )


def dump_result(model: Model, value: BaseModel) -> Any:
    return _escape_json(_dump_json(model, value, by_alias=True))


def _reveal_secrets(data: Any, source: Any) -> Any:
    """Return `data` with the real value of each masked secret. `source` is the same dump in Python form."""
    if isinstance(source, SECRET_CLASSES):
        return to_jsonable_python(source.get_secret_value())
    if type(data) is dict and isinstance(source, dict) and len(data) == len(source):
        return {key: _reveal_secrets(data[key], item) for key, item in zip(data, source.values(), strict=True)}
    if type(data) is list and isinstance(source, list | tuple) and len(data) == len(source):
        return list(map(_reveal_secrets, data, source, strict=True))
    return data


def _get_content(value: Any) -> Any:
    """Return what an argument must keep, in comparable form. That excludes private attributes, and NaN equals NaN."""
    if isinstance(value, BaseModel):
        cls = type(value)
        fields = {name: vars(value).get(name) for name in cls.model_fields} | (value.model_extra or {})
        return cls.__pydantic_generic_metadata__["origin"] or cls, _get_content(fields)
    if isinstance(value, dict):
        return {key: _get_content(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return isinstance(value, list), [_get_content(item) for item in value]
    return "NaN" if isinstance(value, float) and value != value else value


def dump_argument(model: Model, value: BaseModel, *, is_identity: bool) -> Any:
    """Return JSON from which validation gives `value` again. Raise CodecError if there is none.

    Unset fields are left out where that works, so that they stay unset.
    """
    expected, reason = _get_content(value), ""
    for by_alias in (True, False):
        for exclude_unset in (False,) if is_identity else (True, False):
            options: dict[str, Any] = {"by_alias": by_alias, "exclude_unset": exclude_unset, "round_trip": True}
            source = call_pydantic(model, functools.partial(value.model_dump, warnings=False, **options))
            data = _escape_json(_reveal_secrets(_dump_json(model, value, **options), source))
            data = data if by_alias else model.add_tag(data)
            try:
                if _get_content(validate_input(model, data)) == expected:
                    return data
            except CodecError as error:
                reason = f" ({error})"
    if type(value) is not model.cls:
        raise model.create_subclass_error(value)
    raise CodecError(
        f"this {model.name} would not arrive as it is, because the receiver validates its JSON again{reason}; "
        "make its validators accept their own output unchanged, or pass the unvalidated input as a dict"
    )


def load_result(model: Model, data: Any, depth: int, traversal: Traversal) -> Any:
    """Return a model that serializes to `data`. It has been validated already, so no validator may change it again."""
    try:
        value = validate_input(model, data)
        if dump_result(model, value) == data:
            return value
        reason = "its validators change it"
    except CodecError as error:
        value, reason = None, str(error)
    try:
        constructed = call_pydantic(model, lambda: _construct_model(model, data, depth, traversal))
        if dump_result(model, constructed) == data:
            return constructed
    except CodecError:
        pass
    # The sender may have another version of the class, with fewer or more fields.
    dumped: Any = None if value is None else dump_result(model, value)
    if type(data) is type(dumped) is dict and all(dumped[key] == data[key] for key in dumped.keys() & data.keys()):
        return value
    raise CodecError(f"this {model.name} cannot be rebuilt from its JSON: {reason}")


def _construct_model(model: Model, data: Any, depth: int, traversal: Traversal) -> BaseModel:
    cls = model.cls
    members = {"root": data} if issubclass(cls, RootModel) else dict(unescape_keys(data))
    for name, computed in cls.model_computed_fields.items():
        members.pop(computed.alias or name, None)
    fields = {}
    for name, field in cls.model_fields.items():
        if (key := field.serialization_alias or name) in members:
            fields[name] = _read_field(model, name, members.pop(key), depth + 1, traversal)
        elif field.is_required():
            raise CodecError("the field is missing", name)
    value = cls.model_construct(set(fields), **fields)
    vars(value).update(fields)
    if value.model_extra is not None:
        value.model_extra.clear()
        value.model_extra.update(_remove_tags(members))
    return value


def _read_field(model: Model, name: str, data: Any, depth: int, traversal: Traversal) -> Any:
    try:
        if codec := model.fields.get(name):
            return codec.read(data, depth, traversal)
        annotation: Any = model.cls.model_fields[name].annotation
        return TypeAdapter(annotation).validate_json(dumps(_remove_tags(data)))
    except CodecError, ValidationError:
        # An API client that overrides `model_construct` keeps whatever its server has sent.
        if any("model_construct" in vars(base) for base in model.cls.__mro__ if base not in (BaseModel, RootModel)):
            return _remove_tags(data)
        raise
