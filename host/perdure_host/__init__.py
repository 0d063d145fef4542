"""The host: runs durable agents. Names load on first use, so that the command line starts quickly."""

import importlib
from typing import TYPE_CHECKING

from .errors import InvalidRequest as InvalidRequest
from .errors import InvocationError as InvocationError
from .errors import PerdureError as PerdureError

if TYPE_CHECKING:
    from .api.item_stream import ItemStream as ItemStream
    from .client.client import Client as Client
    from .server.embedded import Host as Host
else:
    _MODULE_BY_NAME = {"Host": "server.embedded", "Client": "client.client", "ItemStream": "api.item_stream"}

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'perdure_host' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
