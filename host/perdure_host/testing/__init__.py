"""The pytest plugin. Every pytest run in the environment loads it, so the host is imported on first use."""

import importlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .temporary import TemporaryHost as TemporaryHost
else:

    def __getattr__(name: str) -> object:
        if name != "TemporaryHost":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.temporary").TemporaryHost


_TERMINAL_DESCRIPTOR = pytest.StashKey[int]()


def pytest_configure(config: pytest.Config) -> None:
    if os.isatty(2):
        # During a test, pytest captures stderr, and a long build would look like a hang.
        config.stash[_TERMINAL_DESCRIPTOR] = descriptor = os.dup(2)
        config.add_cleanup(lambda: os.close(descriptor))
    config.addinivalue_line("markers", "perdure(**options): the settings, `now` and `timeout` of `perdure_host`")


@pytest.fixture
def perdure_host(request: pytest.FixtureRequest) -> Iterator[TemporaryHost]:
    """Provides a `TemporaryHost`: a host with no data, which can be crashed and whose clock skips waits."""
    from .temporary import TemporaryHost

    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("perdure"):
        if marker.args:
            raise pytest.UsageError("pytest.mark.perdure takes only keywords, such as allow_net=['127.0.0.1']")
        options = dict(marker.kwargs) | options
    if descriptor := request.config.stash.get(_TERMINAL_DESCRIPTOR, None):
        options.setdefault("on_progress", lambda text: os.write(descriptor, f"perdure: {text}...\n".encode()))
    with TemporaryHost(**options) as host:
        yield host
