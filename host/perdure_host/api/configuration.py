"""Handlers of the operations on configuration values, secrets and named retry rules."""

import json
import re
from typing import Any

from ..agents.runtime import Runtime
from ..capabilities.perdure.context import CONFIG
from ..capabilities.perdure.secrets import REDACTED_SECRETS, SECRETS
from ..errors import InvalidRequest, NotFound
from ..net import vault
from ..replay.retries import read_rule
from ..storage.limits import LIMIT_PREFIX, REQUEST_POLICIES
from ..storage.store import Store
from .models import RetryRuleInfo, SecretInfo
from .syntax import require_text


async def set_config(runtime: Runtime, name: str, value: str | None) -> None:
    """Sets a configuration value, or removes it if `value` is None."""
    require_text(name, value)
    runtime.store.set_value(CONFIG, name, value)


async def set_secret(runtime: Runtime, name: str, value: str, hosts: list[str]) -> None:
    """Stores `value` encrypted. It is injected only into requests to `hosts`, each of which is HOST or HOST:PORT."""
    runtime.store.set_value(SECRETS, name, vault.encrypt_secret(name, value, hosts))


async def unset_secret(runtime: Runtime, name: str) -> None:
    """Removes the secret `name`."""
    _remove_value(runtime.store, SECRETS, name, "secret")
    runtime.store.set_value(REDACTED_SECRETS, name, None)


async def list_secrets(runtime: Runtime) -> list[SecretInfo]:
    """Returns each secret's name and hosts. No operation returns a secret's value."""
    records = runtime.store.list_values(SECRETS)
    return [{"name": name, "hosts": vault.decode_record(records[name]).hosts} for name in sorted(records)]


async def set_retry_rule(runtime: Runtime, name: str, policy: str, when: str | None = None, priority: int = 0) -> None:
    """Stores a rule. `policy` and `when` are Python expressions: `exponential("100ms")`, `status_in(503)`."""
    from .retry_syntax import parse_rule

    if not re.fullmatch(vault.NAME, name):
        raise InvalidRequest(f"{name!r} cannot name a retry policy: use letters, digits, '_', '.' and '-'")
    record: dict[str, Any] = json.loads(parse_rule(policy, when, priority)) | {"source": [policy, when]}
    runtime.store.set_value(REQUEST_POLICIES, name, json.dumps(record))


async def unset_retry_rule(runtime: Runtime, name: str) -> None:
    """Removes the retry rule `name`."""
    if name.startswith(LIMIT_PREFIX):
        raise NotFound(f"there is no retry policy named {name!r}")
    _remove_value(runtime.store, REQUEST_POLICIES, name, "retry policy")


async def list_retry_rules(runtime: Runtime) -> list[RetryRuleInfo]:
    """Returns the rules in the order in which they are matched."""
    policies = runtime.store.list_values(REQUEST_POLICIES)
    rules = {name: read_rule(text) for name, text in policies.items() if not name.startswith(LIMIT_PREFIX)}
    return [
        {"name": name, "priority": rule.priority, "policy": rule.source[0], "when": rule.source[1]}
        for name, rule in sorted(rules.items(), key=lambda item: (-item[1].priority, item[0]))
    ]


def _remove_value(store: Store, kind: str, name: str, display_kind: str) -> None:
    if store.get_value(kind, name) is None:
        raise NotFound(f"there is no {display_kind} named {name!r}")
    store.set_value(kind, name, None)
