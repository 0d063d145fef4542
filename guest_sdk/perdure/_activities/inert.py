"""The guest's value of a top-level name that only activities use. The build binds such names to it."""

from typing import NoReturn

_BINARY_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_SPECIAL_METHODS = (
    *("call", "setattr", "getitem", "setitem", "iter", "contains", "len", "bool", "enter", "exit", "aenter", "aexit"),
    *("str", "format", "int", "float", "index", "fspath", "lt", "le", "gt", "ge", "mro_entries", "instancecheck"),
    *_BINARY_OPERATORS,
    *(f"r{operator}" for operator in _BINARY_OPERATORS),
)


class Inert:
    """Raises RuntimeError on any use."""

    __slots__ = ("_name",)
    _name: str

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_name", name)

    def _reject_use(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._name!r} exists only in activities, because no agent code refers to it by name; "
            "use it in an @activity function, or refer to it by name"
        )

    def __getattr__(self, attribute: str) -> NoReturn:
        # `inspect`, `copy` and the SDK probe every global for special attributes.
        if attribute.startswith("__") and attribute != "__version__":
            raise AttributeError(attribute)
        self._reject_use()

    def __repr__(self) -> str:
        return f"<{self._name}, which exists only in activities>"


for _method in _SPECIAL_METHODS:
    setattr(Inert, f"__{_method}__", Inert._reject_use)
