"""Patches the OpenAI Agents SDK and Pydantic AI, so that running an agent object of theirs leaves no state."""

import asyncio
import functools
import itertools
import time
import uuid
import weakref
from typing import Any

from perdure._runtime.event_loop import EventLoop


def _patch_loop_creation() -> None:
    """Make `asyncio.new_event_loop` record nothing. A framework's `run_sync` calls it in an instance's first run only,
    and asyncio reads the clock to get its resolution.
    """
    clock_info = time.get_clock_info("monotonic")

    def create_loop() -> EventLoop:
        get_clock_info = time.get_clock_info
        vars(time)["get_clock_info"] = lambda name: clock_info
        try:
            return EventLoop()
        finally:
            vars(time)["get_clock_info"] = get_clock_info

    vars(asyncio)["new_event_loop"] = create_loop


def patch_sdk_agent(module: Any) -> None:
    """Patch `agents.agent`. An `Agent` draws a token in its first tool call, which a restored instance would repeat."""
    _patch_loop_creation()
    finish_construction = module.Agent.__post_init__

    @functools.wraps(finish_construction)
    def construct_with_token(sdk_agent: Any) -> None:
        finish_construction(sdk_agent)
        sdk_agent._function_approval_identity = weakref.ref(sdk_agent), uuid.uuid4().hex

    module.Agent.__post_init__ = construct_with_token


def create_trace_provider(agents: Any) -> None:
    """Create the trace provider of `agents` now. It reads the clock, and is otherwise created in the first run."""
    agents.tracing.get_trace_provider()


def patch_node_ids(module: Any) -> None:
    """Patch `pydantic_graph.id_types`. An agent's graph is built in its first run only, with random temporary ids."""
    numbers = itertools.count()
    module.generate_placeholder_node_id = lambda label: f"{module._NODE_ID_PLACEHOLDER_PREFIX}:{label}:{next(numbers)}"


def patch_provider(module: Any) -> None:
    """Patch `pydantic_ai.providers`. A provider replaces an HTTP client that it owns in each new event loop, and closes
    it after use. A guest's client has no connections, so the provider need not own it.
    """
    _patch_loop_creation()
    module.Provider._own_http_client = property(lambda provider: None, lambda provider, client: None)
