"""The parts of HTTP clients and SDKs that change as they are used, and on which no later request depends."""

#: By the package and name of a class: the attributes that do not count as the state of its instances.
_CACHE_ATTRIBUTES: dict[tuple[str, str], tuple[str, ...]] = {
    # These hold the time of the last request.
    ("http", "CookieJar"): ("_now",),
    ("http", "CookiePolicy"): ("_now",),
    # A patched client has no connections, so being open or having a pool makes no difference.
    ("httpx", "BaseClient"): ("_state",),
    ("httpx2", "BaseClient"): ("_state",),
    ("urllib3", "PoolManager"): ("pools",),
    ("stripe", "HTTPClient"): ("_thread_local",),
    ("anthropic", "BaseClient"): ("_lazy_tracer",),
    ("agents", "Agent"): ("_function_approval_identity",),
    # The SDK attaches this record to a client, and compares the client with it.
    ("perdure", "_Construction"): ("initial_state",),
}
# The objects of these packages hold fixed settings, and caches of the service models.
_STATELESS_PACKAGES = frozenset({"botocore", "s3transfer"})
# A service only holds the services that it has loaded, and its client's settings.
_STATELESS_CLASSES = frozenset({("stripe", "StripeService")})


def _list_class_keys(cls: type) -> list[tuple[str, str]]:
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]


def is_stateless(cls: type) -> bool:
    keys = _list_class_keys(cls)
    return keys[0][0] in _STATELESS_PACKAGES or not _STATELESS_CLASSES.isdisjoint(keys)


def list_cache_attributes(cls: type) -> list[str]:
    return [name for key in _list_class_keys(cls) for name in _CACHE_ATTRIBUTES.get(key, ())]
