"""Lets a field hold an SDK's client. A snapshot stores the constructor's arguments, and a load passes them again."""

import functools
from typing import Any

from perdure._introspection.object_graph import ObjectGraphSnapshot
from perdure.codec import register_handle

_CONSTRUCTION_ATTRIBUTE = "_perdure_construction"


class _Construction:
    """The arguments with which a client was created, and its state at that time."""

    def __init__(self, client: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        vars(client)[_CONSTRUCTION_ATTRIBUTE] = self
        self.initial_state = ObjectGraphSnapshot({"client": {"state": client}})


def _get_construction(client: object) -> _Construction:
    construction: _Construction = vars(client)[_CONSTRUCTION_ATTRIBUTE]
    if any(construction.initial_state.iterate_changes()):
        raise ValueError(
            f"this {type(client).__name__} was changed after it was created, and would be restored without the change; "
            "pass the setting to its constructor"
        )
    return construction


def _save_client(client: object) -> dict[str, Any]:
    construction = _get_construction(client)
    return {"args": list(construction.args), "kwargs": construction.kwargs}


def _load_client(saved: dict[str, Any], client_class: Any, _type_arguments: object) -> Any:
    try:
        return client_class(*saved["args"], **saved["kwargs"])
    except Exception as error:
        raise ValueError(f"cannot create {client_class.__name__} from its saved arguments: {error!r}") from error


def _copy_client(client: object, _memo: object) -> Any:
    construction = _get_construction(client)
    return type(client)(*construction.args, **construction.kwargs)


def register_client_class(client_class: Any) -> None:
    """Make `client_class` a supported type, whose instances can also be a field's default."""
    construct = client_class.__init__

    @functools.wraps(construct)
    def construct_recorded(client: object, *args: Any, **kwargs: Any) -> None:
        construct(client, *args, **kwargs)
        _Construction(client, args, kwargs)

    def initialize_subclass(subclass: Any, /, **options: Any) -> None:
        super(client_class, subclass).__init_subclass__(**options)
        # A subclass, such as AzureOpenAI, takes other arguments than those that it passes to its base.
        register_client_class(subclass)

    client_class.__init__, client_class.__deepcopy__ = construct_recorded, _copy_client
    client_class.__init_subclass__ = classmethod(initialize_subclass)
    register_handle(client_class, save=_save_client, load=_load_client, saved_as=dict[str, Any])
