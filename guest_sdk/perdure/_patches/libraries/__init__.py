"""Patches for libraries that need threads, or whose requests depend on state that a snapshot does not have."""

from collections.abc import Callable
from typing import Any

from perdure._patches.libraries import botocore, frameworks, llm_clients, rpds, stripe, threads, warm_up

#: By module name, the function that patches the module after its top-level code has run.
LIBRARY_PATCHES: dict[str, Callable[[Any], None]] = {
    "agents": frameworks.create_trace_provider,
    "agents.agent": frameworks.patch_sdk_agent,
    "agents.tracing.processors": threads.patch_trace_processor,
    "anthropic": warm_up.warm_up_anthropic,
    "anthropic._base_client": llm_clients.patch_base_client,
    "anthropic._client": llm_clients.register_anthropic_clients,
    "anyio._backends._asyncio": threads.patch_anyio_backend,
    "botocore.auth": botocore.patch_signer,
    "botocore.awsrequest": botocore.patch_connection,
    "concurrent.futures.thread": threads.patch_executor,
    "genai_prices": warm_up.warm_up_prices,
    "openai": warm_up.warm_up_openai,
    "openai._base_client": llm_clients.patch_base_client,
    "openai._client": llm_clients.register_openai_clients,
    "pydantic_ai.providers": frameworks.patch_provider,
    "pydantic_graph.id_types": frameworks.patch_node_ids,
    "rpds": rpds.patch_iteration_order,
    "stripe": stripe.disable_telemetry,
    "stripe._stripe_client": stripe.register_client,
}
