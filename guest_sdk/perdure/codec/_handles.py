"""Codecs for handles: objects such as promises, which refer to an external resource and are encoded as its id."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._core import Codec, Schema, Traversal
from ._errors import CodecError


class Registration(NamedTuple):
    save: Callable[[Any], Any]
    load: Callable[[Any, Any, tuple[Any, ...]], Any]
    saved_as: Any
    proxy_class: type | None
    is_local: Callable[[Any], bool] | None


_registry: dict[type, Registration] = {}


def register_handle(
    cls: type,
    *,
    save: Callable[[Any], Any],
    load: Callable[[Any, Any, tuple[Any, ...]], Any],
    saved_as: Any = str,
    proxy_class: type | None = None,
    is_local: Callable[[Any], bool] | None = None,
) -> None:
    """Give `cls` and its subclasses a JSON form.

    `save(handle)` returns a value of the type `saved_as`. `load(saved, cls, arguments)` rebuilds the handle from that
    value, the annotated class and its type arguments, each of which `get_codec` accepts. Either may raise ValueError to
    reject a value. With `proxy_class`, the handles are instances of that class instead of `cls`. A handle whose
    saved value `is_local` accepts has a meaning only in its own agent, so it cannot be an argument or a result.
    """
    _registry[cls] = Registration(save, load, saved_as, proxy_class, is_local)


def find_registration(cls: type) -> Registration | None:
    return next((_registry[base] for base in cls.__mro__ if base in _registry), None)


class Handle(Codec):
    def __init__(self, cls: type, arguments: tuple[Any, ...], registration: Registration, saved: Codec) -> None:
        self.name = self.tag = cls.__name__
        self.classes, self.kinds, self.textual = (registration.proxy_class or cls,), saved.kinds, saved.textual
        self._arguments, self._registration, self._saved = arguments, registration, saved

    def write(self, value: Any, depth: int, traversal: Traversal) -> Any:
        if type(value) is not self.classes[0]:
            self.check_subclass(value, traversal)
        saved = _call_hook(self._registration.save, value)
        self._check_scope(saved, traversal)
        # What `save` returns may be a temporary object, so its id must not be added to `traversal.seen`.
        return self._saved.write(saved, depth, Traversal(state=traversal.state))

    def read(self, data: Any, depth: int, traversal: Traversal) -> Any:
        saved = self._saved.read(self.strip_tag(data), depth, traversal)
        self._check_scope(saved, traversal)
        return _call_hook(self._registration.load, saved, self.classes[0], self._arguments)

    def _check_scope(self, saved: Any, traversal: Traversal) -> None:
        is_local = self._registration.is_local
        if is_local and not (traversal.state or traversal.exact) and is_local(saved):
            raise CodecError(f"this {self.name} cannot leave the agent that made it; pass its result instead")

    def matches_shape(self, data: Any) -> bool:
        return self._saved.matches_shape(data)

    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        return self._saved.build_schema(definitions)


def _call_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return hook(*arguments)
    except CodecError:
        raise
    except ValueError as error:
        raise CodecError(str(error)) from error
