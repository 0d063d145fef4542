"""The host's settings. Each is also an environment variable: `max_queue` is PERDURE_MAX_QUEUE."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from .errors import InvalidRequest
from .process_memory import read_memory_limit

MIB = 1 << 20
# The least default of `max_memory_bytes`, which also counts the initial heap that instances share.
_MIN_DEFAULT_MEMORY_BYTES = 64 * MIB
Positive = Annotated[int, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    data: str = ".perdure"
    #: The directory of built and compiled components. If empty, the user's cache directory.
    cache: str = ""
    #: HOST or HOST:PORT for each non-public address that agents may reach.
    allow_net: tuple[str, ...] = ()
    #: Whether to run the activities of an app whose source this host was not given.
    allow_activities: bool = False
    max_activity_workers: Positive = 32
    file_snapshots: bool = True
    #: What the snapshot policy `default` stands for: `default`, `disabled`, `every(N)` or `periodic(DURATION)`.
    default_snapshot_policy: str = "default"
    compiler: Literal["cranelift", "winch"] = "cranelift"
    #: Unless it is given, at most `max_resident_bytes`.
    max_memory_bytes: Positive = 2048 * MIB
    max_files_bytes: Positive = 4096 * MIB
    #: No string over 120 MiB can leave a guest.
    max_payload_bytes: Annotated[int, msgspec.Meta(gt=0, le=120 * MIB)] = 100 * MIB
    max_snapshot_bytes: Positive = 512 * MIB
    #: The maximum number of outgoing requests in progress. One peer gets half of them, and one agent half of those.
    max_connections: Positive = 1024
    #: How much one invocation may write to stdout and stderr.
    max_output_bytes: Positive = 16 * MIB
    max_queue: Positive = 100_000
    max_cpu_seconds: Annotated[float, msgspec.Meta(gt=0)] = 300.0
    #: How many idle or waiting agents keep their instance in memory.
    max_resident: Annotated[int, msgspec.Meta(ge=0)] = 1000
    #: The memory budget of all instances. If 0, half of the machine's memory or of the container's limit.
    max_resident_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0
    #: How long to wait for another process to release the data directory.
    lock_seconds: Annotated[float, msgspec.Meta(ge=0)] = 30.0
    #: How long work in flight may take to finish at shutdown.
    drain_seconds: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    #: The URL of a PostgreSQL database, which replaces the data directory, and the schema to use in it.
    database: str = ""
    database_schema: Annotated[str, msgspec.Meta(pattern=r"\A\w{1,63}\Z")] = "perdure"
    #: How long a host blocks on an unresponsive database before it drops its agents from memory.
    database_seconds: Annotated[float, msgspec.Meta(gt=0)] = 10.0
    #: How long after a host's last heartbeat other hosts take over its agents.
    lease_seconds: Annotated[float, msgspec.Meta(ge=0.5)] = 3.0
    #: HOST or HOST:PORT at which other hosts reach this one. If empty, the address from which it reaches the database.
    advertise: str = ""

    #: The URL of the server that commands use in place of the data directory.
    url: str = ""
    #: The admin token. If empty, a server generates one and stores it in the data directory.
    token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]*\Z")] = ""
    bind: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 9881
    #: Names besides loopback's that requests to a server on loopback may be addressed to, as by a proxy.
    allow_host: tuple[str, ...] = ()
    #: Whether a server on loopback with no `token` takes calls without a token even though named tokens or a proxy
    #: are in use.
    allow_anonymous: bool = False
    #: The origins whose pages may call a server from a browser, such as https://app.example.com.
    allow_origin: tuple[str, ...] = ()
    #: The maximum size of a request to a `@webhook` method, which needs no token.
    max_webhook_bytes: Positive = 256 << 10
    #: The maximum number of concurrent requests, and the maximum bytes buffered for them and their responses.
    max_requests: Positive = 10_000
    max_buffered_bytes: Positive = 512 * MIB
    #: The timeout for a client that stalls while it sends a request or reads a response.
    client_seconds: Annotated[float, msgspec.Meta(gt=0)] = 10.0
    log_format: Literal["auto", "text", "json"] = "auto"
    access_log: bool = False

    @property
    def cache_dir(self) -> Path:
        if self.cache:
            return Path(self.cache)
        from platformdirs import user_cache_path

        return user_cache_path("perdure")


def load_settings(**given: Any) -> Settings:
    """Returns the settings from the arguments that are not None, then the environment, then the defaults."""
    values: dict[str, Any] = {
        name: text for name in Settings.__struct_fields__ if (text := os.environ.get(f"PERDURE_{name.upper()}"))
    }
    for name, value in given.items():
        if value is not None:
            values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    for name in ("allow_net", "allow_host", "allow_origin"):
        if isinstance(values.get(name), str):
            values[name] = values[name].replace(",", " ").split()
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"bad setting: {error}") from None
    if settings.default_snapshot_policy != "default":
        from perdure.definitions.policy import parse_policy

        try:
            parse_policy(settings.default_snapshot_policy)
        except ValueError as error:
            raise InvalidRequest(f"bad setting default_snapshot_policy: {error}") from None
    budget_bytes, max_memory_bytes = settings.max_resident_bytes or read_memory_limit() // 2, settings.max_memory_bytes
    if "max_memory_bytes" not in values:
        max_memory_bytes = min(max_memory_bytes, max(budget_bytes, _MIN_DEFAULT_MEMORY_BYTES))
    return msgspec.structs.replace(settings, max_resident_bytes=budget_bytes, max_memory_bytes=max_memory_bytes)


def format_limit_error(what: str, size: int, setting: str, limit: float) -> str:
    return f"{what} is {size:,} bytes, over the limit of {limit:,} ({format_setting_name(setting)})"


def format_setting_name(setting: str) -> str:
    return f"the setting {setting}, or PERDURE_{setting.upper()}"
