"""The base class of all codecs.

A codec is built once for each type. `write` and `read` recurse through a value with one `Traversal`, which the public
methods create. State is encoded strictly: it either round-trips with the same types and no lost aliasing, or is
rejected.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, Literal

from ._errors import CodecError, TooDeep, describe_value
from ._tags import VALUE, get_tag, wrap_in_tag
from ._text import canonicalize_json

MAX_DEPTH = 200

Schema = dict[str, Any]
Direction = Literal["input", "output"] | None


class Rank(IntEnum):
    """The priority of a union's members for untagged JSON that matches several. Stored data depends on this order."""

    PLAIN = 0
    FLOAT = 1
    LIST = 2
    TUPLE = 3
    SET = 4
    FROZENSET = 5
    DEQUE = 6
    DICT = 7
    ORDERED_DICT = 8
    DEFAULTDICT = 9
    COUNTER = 10
    NAMED = 11
    """Classes and types written as text. None is preferred to another, so a tie needs a tag."""


class Traversal:
    """The options and state of one pass over a value."""

    __slots__ = (
        "any_class",
        "cached_failures",
        "exact",
        "identity",
        "is_argument",
        "is_result",
        "path",
        "seen",
        "state",
        "strict",
    )

    def __init__(
        self,
        *,
        state: bool,
        seen: dict[int, str] | None = None,
        path: str = "",
        any_class: bool = False,
        identity: bool = False,
        strict: bool = False,
        exact: bool = False,
        is_argument: bool = False,
        is_result: bool = False,
    ) -> None:
        self.state = state
        self.seen = {} if seen is None else seen
        self.path = path
        self.any_class = any_class
        self.identity = identity
        #: Whether reading state rejects a saved field that its record lacks.
        self.strict = strict
        #: Whether what is written will be read as state, although it need not meet the rules for state.
        self.exact = exact
        #: Whether the receiver will validate what is written, and whether the sender has validated what is read.
        self.is_argument, self.is_result = is_argument, is_result
        #: Why a union's member rejected a value, by the value's id. The value is retained so that its id is not reused.
        self.cached_failures: dict[tuple[Codec, int], tuple[object, str, str]] = {}

    def register_mutable(self, value: object) -> None:
        """Register a mutable object in state. Raise CodecError if it is aliased, since it would be restored as two
        objects.
        """
        if self.exact:
            return
        if id(value) in self.seen:
            raise CodecError(
                f"this {type(value).__name__} is also held in {self.seen[id(value)] or 'the same value'}, "
                "and would be restored as two separate objects; store a copy or a key in one of the places"
            )
        self.seen[id(value)] = self.path

    def truncate_seen(self, count: int) -> None:
        while len(self.seen) > count:
            self.seen.popitem()


def create_depth_error() -> TooDeep:
    return TooDeep(f"the value contains itself or is nested more than {MAX_DEPTH} levels deep")


class _SchemaDefinition(dict[str, Any]):
    owner: Codec


class SchemaDefinitions(dict[str, Schema]):
    """Named schemas. `direction` says how the type that is being described is used, or is None for both ways."""

    direction: Direction = None


@contextlib.contextmanager
def use_direction(definitions: dict[str, Schema], direction: Direction) -> Iterator[None]:
    """Set the `direction` of `definitions` within the block, if they have one."""
    if not isinstance(definitions, SchemaDefinitions):
        yield
        return
    previous, definitions.direction = definitions.direction, direction
    try:
        yield
    finally:
        definitions.direction = previous


class Codec(ABC):
    """Converts between the values of one annotation and JSON."""

    name: str
    """The annotation, as in `list[int]`."""
    tag: str
    """The name of the values' class, as in `list`."""
    classes: tuple[type, ...] = ()
    """The classes of the values."""
    kinds: frozenset[type] = frozenset()
    """The classes of the untagged JSON that may be read."""
    plain: frozenset[type] = frozenset()
    """Classes whose values are their own JSON, so that containers need not make a call for each."""
    parts: Sequence[Codec] = ()
    rank = Rank.NAMED
    textual = False
    """Whether every value is written as a string."""
    has_state_form = False
    """Whether state is written in a form that `matches_shape` does not recognize."""

    @property
    def is_optional(self) -> bool:
        """Return whether the annotation includes None, which is then the value of a field that saved state lacks."""
        return False

    def encode(self, value: Any) -> Any:
        """Return the JSON of an argument or result."""
        return value if type(value) in self.plain else run_traversal(self.write, value, Traversal(state=False))

    def encode_argument(self, value: Any) -> Any:
        """Like `encode`, but reject a model that the receiver's validation would change."""
        if type(value) in self.plain:
            return value
        return run_traversal(self.write, value, Traversal(state=False, is_argument=True))

    def decode_result(self, data: Any) -> Any:
        """Like `decode`, for another agent's result. A model's validators do not change it again."""
        if type(data) in self.plain:
            return data
        return run_traversal(self.read, data, Traversal(state=False, is_result=True))

    def encode_exact(self, value: Any) -> Any:
        """Like `encode`, for a value that `decode_state` will read: that of an operation or an activity."""
        if type(value) in self.plain:
            return value
        return run_traversal(self.write, value, Traversal(state=False, exact=True))

    def decode(self, data: Any) -> Any:
        """Decode an argument or result. Unknown members are rejected, and dataclasses run their `__init__`."""
        return data if type(data) in self.plain else run_traversal(self.read, data, Traversal(state=False))

    def encode_identity(self, value: Any) -> Any:
        """Return the canonical JSON of a constructor argument. Key order is significant only in an OrderedDict."""
        traversal = Traversal(state=False, identity=True)
        return run_traversal(lambda *arguments: canonicalize_json(self.write(*arguments)), value, traversal)

    def encode_state(self, value: Any, seen: dict[int, str], path: str) -> Any:
        """Return the JSON of the field `path`. All fields of one save share `seen`."""
        try:
            return run_traversal(self.write, value, Traversal(state=True, seen=seen, path=path))
        except CodecError as error:
            raise error.prepend_name(path) from None

    def decode_state(self, data: Any, *, strict: bool = False) -> Any:
        """Decode the result of `encode_state`. New fields take their defaults. Removed ones are ignored unless
        `strict`.
        """
        return run_traversal(self.read, data, Traversal(state=True, strict=strict))

    @abstractmethod
    def build_schema(self, definitions: dict[str, Schema]) -> Schema:
        """Return the JSON Schema of the result of `encode`. Named types are added to `definitions`."""

    @abstractmethod
    def write(self, value: Any, depth: int, traversal: Traversal) -> Any: ...

    @abstractmethod
    def read(self, data: Any, depth: int, traversal: Traversal) -> Any: ...

    def list_tagged_members(self) -> list[Codec]:
        """Return the members of a union whose untagged JSON another member could read."""
        return []

    def accepts_value(self, value: Any) -> bool:
        """Return whether `write` may accept `value`, which has the right class. This must not recurse."""
        return True

    def accepts_json_kind(self, data: Any) -> bool:
        """Return whether `read` may accept `data`, without inspecting the contents of an array or object."""
        tag = get_tag(data)
        return type(data) in self.kinds if tag is None else self.accepts_tag(tag)

    def matches_shape(self, data: Any) -> bool:
        """Return whether `read` may accept untagged `data` of an accepted kind, inspecting one level."""
        return self.accepts_json_kind(data)

    def is_likely_match(self, data: Any) -> bool:
        """Return whether `data`, which fails `matches_shape`, was probably intended as this type."""
        return False

    def accepts_tag(self, tag: str) -> bool:
        return tag == self.tag

    def add_tag(self, data: Any) -> Any:
        return data if get_tag(data) == self.tag else wrap_in_tag(self.tag, data)

    def strip_tag(self, data: Any) -> Any:
        """Return the JSON inside a tag that this type accepts. Untagged JSON is returned unchanged."""
        tag = get_tag(data)
        if tag is None:
            return data
        if tag != self.name and not self.accepts_tag(tag):
            raise self.create_mismatch_error(data)
        return data[VALUE]

    def create_mismatch_error(self, found: Any) -> CodecError:
        tag = get_tag(found)
        return CodecError(f"expected {self.name}, got {describe_value(found) if tag is None else tag[:80]}")

    def check_subclass(self, value: Any, traversal: Traversal) -> None:
        """Raise CodecError for a value that is not of the exact class, unless it is of a subclass and is not state."""
        if not isinstance(value, self.classes) or isinstance(value, bool):
            raise self.create_mismatch_error(value)
        if traversal.state:
            raise self.create_subclass_error(value)

    def create_subclass_error(self, value: Any) -> CodecError:
        found = type(value).__name__
        return CodecError(
            f"expected {self.name}, got its subclass {found}, which would not come back as {found}; "
            f"name {found} in the annotation or convert the value"
        )

    def add_definition(self, definitions: dict[str, Schema], body: Callable[[], Schema]) -> Schema:
        """Return a reference to this type's schema, adding it to `definitions` if necessary. Duplicate names get a
        suffix.
        """
        name = stem = re.sub(r"[^A-Za-z0-9_.]+", "_", self.name).strip("_") or "Type"
        number = 1
        while name in definitions and getattr(definitions[name], "owner", None) is not self:
            number += 1
            name = f"{stem}_{number}"
        if name not in definitions:
            definition = definitions[name] = _SchemaDefinition(title=self.name)
            definition.owner = self
            # The one definition serves both directions.
            with use_direction(definitions, None):
                definition.update(body())
        return {"$ref": f"#/components/schemas/{name}"}


def run_traversal(step: Callable[[Any, int, Traversal], Any], subject: Any, traversal: Traversal) -> Any:
    try:
        return step(subject, 0, traversal)
    except RecursionError:
        # The caller's stack was already too deep to reach MAX_DEPTH.
        raise create_depth_error() from None


def format_generic_name(base: str, parts: Sequence[Codec]) -> str:
    if all(part.name == "Any" for part in parts):
        return base
    return f"{base}[{', '.join(part.name for part in parts)}]"
