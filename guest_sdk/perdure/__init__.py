"""Durable agents in plain Python.

Names load on first use, so that the host can import `perdure.codec` without the rest.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure import http as http
    from perdure import retry as retry
    from perdure import websocket as websocket
    from perdure._activities.declaration import activity as activity
    from perdure._messaging.completion import as_completed as as_completed
    from perdure._messaging.completion import race as race
    from perdure._messaging.futures import Future as Future
    from perdure._messaging.futures import Promise as Promise
    from perdure._messaging.futures import Scheduled as Scheduled
    from perdure._messaging.remote import oplog_commit as oplog_commit
    from perdure._messaging.remote import remote as remote
    from perdure._messaging.remote import schedule as schedule
    from perdure._messaging.remote import send as send
    from perdure._messaging.remote import start as start
    from perdure._operations.durable import Effect as Effect
    from perdure._operations.durable import OperationError as OperationError
    from perdure._operations.durable import durable as durable
    from perdure._operations.saga import CompensationError as CompensationError
    from perdure._operations.saga import saga as saga
    from perdure._operations.signature import Private as Private
    from perdure._runtime.context import Principal as Principal
    from perdure._runtime.context import RestoreContext as RestoreContext
    from perdure._runtime.context import agent_id as agent_id
    from perdure._runtime.context import config as config
    from perdure._runtime.context import idempotency_key as idempotency_key
    from perdure._runtime.context import is_patched as is_patched
    from perdure._runtime.context import principal as principal
    from perdure._runtime.secret_tags import secret as secret
    from perdure.definitions.annotations import Transient as Transient
    from perdure.definitions.cron import cron as cron
    from perdure.definitions.declaration import agent as agent
    from perdure.definitions.declaration import query as query
    from perdure.definitions.webhook import WebhookRequest as WebhookRequest
    from perdure.definitions.webhook import webhook as webhook
    from perdure.errors import ActivityError as ActivityError
    from perdure.errors import DefinitionError as DefinitionError
    from perdure.errors import ReadOnlyError as ReadOnlyError
    from perdure.errors import RemoteError as RemoteError
    from perdure.errors import SnapshotError as SnapshotError
    from perdure.errors import StreamReset as StreamReset
    from perdure.snapshots.parts import MultipartSnapshot as MultipartSnapshot
    from perdure.snapshots.parts import SnapshotPart as SnapshotPart

_SUBMODULES = ("http", "retry", "websocket")
_NAMES_BY_MODULE = {
    "_activities.declaration": ("activity",),
    "_messaging.completion": ("as_completed", "race"),
    "_messaging.futures": ("Future", "Promise", "Scheduled"),
    "_messaging.remote": ("oplog_commit", "remote", "schedule", "send", "start"),
    "_operations.durable": ("Effect", "OperationError", "durable"),
    "_operations.saga": ("CompensationError", "saga"),
    "_operations.signature": ("Private",),
    "_runtime.context": (
        "Principal",
        "RestoreContext",
        "agent_id",
        "config",
        "idempotency_key",
        "is_patched",
        "principal",
    ),
    "_runtime.secret_tags": ("secret",),
    "definitions.annotations": ("Transient",),
    "definitions.cron": ("cron",),
    "definitions.declaration": ("agent", "query"),
    "definitions.webhook": ("WebhookRequest", "webhook"),
    "errors": ("ActivityError", "DefinitionError", "ReadOnlyError", "RemoteError", "SnapshotError", "StreamReset"),
    "snapshots.parts": ("MultipartSnapshot", "SnapshotPart"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:  # A type checker that saw these would accept any name.
    __all__ = [*_SUBMODULES, *_MODULE_BY_NAME]

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"perdure.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"perdure.{_MODULE_BY_NAME[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
