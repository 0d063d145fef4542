"""Named tokens, each of which authenticates its holder as a distinct principal. Only their hashes are stored."""

import asyncio
import hashlib
import re
import secrets

from perdure import codec

from ..agents.runtime import Runtime
from ..errors import Conflict, InvalidRequest, NotFound
from ..storage.store import Store

#: The principal of each token, by the token's SHA-256.
_PRINCIPAL_KIND = "token"
#: The SHA-256 of each token by its name. Inserting this value is what reserves a name among several hosts.
_NAME_KIND = "token-name"
#: Stored under `_PRINCIPAL_KIND` by the first revocation, so that revoking the last token does not admit anonymous
#: calls.
_TOMBSTONE = "revoked"
#: How long a host on a shared database may cache the fact that no token exists.
NO_TOKENS_CACHE_SECONDS = 0.2
_NAME = re.compile(r"[\w.@+-]{1,200}")
_MAX_PRINCIPAL_CHARACTERS = 4096
ADMIN_PRINCIPAL = '{"tag":"token","val":{"name":"admin"}}'


def generate_token() -> str:
    return f"perdure_{secrets.token_hex(24)}"


def find_principal(store: Store, token: bytes) -> str | None:
    return store.get_value(_PRINCIPAL_KIND, hashlib.sha256(token).hexdigest())


def has_issued_tokens(store: Store) -> bool:
    """Returns whether a named token exists or has ever existed."""
    return bool(store.list_values(_PRINCIPAL_KIND))


def _read_tokens(store: Store) -> dict[str, dict[str, str]]:
    """Returns the `val` of each token's principal, by the token's SHA-256."""
    stored = store.list_values(_PRINCIPAL_KIND)
    return {digest: codec.loads(principal)["val"] for digest, principal in stored.items() if digest != _TOMBSTONE}


def _find_digests(store: Store, name: str) -> list[str]:
    """Returns the SHA-256 of each token called `name`. Format 1 hosts could create several."""
    return [digest for digest, val in _read_tokens(store).items() if val["name"] == name]


async def create_token(runtime: Runtime, name: str, claims: dict[str, str] | None = None) -> str:
    """Creates a token and returns it. It cannot be retrieved again. Its principal's `val` has the name and `claims`."""
    if not _NAME.fullmatch(name) or name == "admin":
        raise InvalidRequest(f"a token's name is letters, digits and _.@+-, and is not 'admin': {name[:200]!r}")
    if claims and "name" in claims:
        raise InvalidRequest("no claim can be called 'name': that is the token's own name")
    principal = codec.dumps({"tag": "token", "val": {"name": name, **(claims or {})}})
    if len(principal) > _MAX_PRINCIPAL_CHARACTERS:
        raise InvalidRequest(f"a token's claims may have {_MAX_PRINCIPAL_CHARACTERS:,} characters in all")
    store, token = runtime.store, generate_token()
    digest = hashlib.sha256(token.encode()).hexdigest()
    if _find_digests(store, name) or not store.add_value(_NAME_KIND, name, digest):
        raise Conflict(f"there is a token named {name!r}; `perdure token revoke` removes it")
    store.set_value(_PRINCIPAL_KIND, digest, principal)
    if runtime.settings.database:
        # Waits until every host's cache has expired, so that all of them reject anonymous calls.
        await asyncio.sleep(NO_TOKENS_CACHE_SECONDS)
    return token


async def list_tokens(runtime: Runtime) -> list[dict[str, str]]:
    """Returns the `val` of each token's principal, sorted by name."""
    return sorted(_read_tokens(runtime.store).values(), key=lambda val: val["name"])


async def revoke_token(runtime: Runtime, name: str) -> None:
    """Revokes the token called `name`, effective from the next request."""
    store = runtime.store
    digests = _find_digests(store, name)
    if not digests and store.get_value(_NAME_KIND, name) is None:
        raise NotFound(f"there is no token named {name!r}")
    store.add_value(_PRINCIPAL_KIND, _TOMBSTONE, "")
    for digest in digests:
        store.set_value(_PRINCIPAL_KIND, digest, None)
    store.set_value(_NAME_KIND, name, None)
