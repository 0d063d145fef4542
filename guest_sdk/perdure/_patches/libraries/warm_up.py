"""Exercises the LLM SDKs during the build, against a mock transport.

They import their resources and build their response models on first use. Without this, each instance would repeat that
work, and hold the result in memory of its own.
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

from perdure._patches import entropy
from perdure._runtime import current

# CPython specializes a function's bytecode in its first calls, which writes to pages that instances would share.
_ROUND_COUNT = 10
_MESSAGES = [{"role": "user", "content": "text"}]
_TOOL_CALL = {"id": "id", "type": "function", "function": {"name": "name", "arguments": "{}"}}
_CHAT_MESSAGE = {"role": "assistant", "content": "text", "tool_calls": [_TOOL_CALL]}
_OPENAI_BODY = {
    "id": "id",
    "choices": [{"index": 0, "finish_reason": "stop", "message": _CHAT_MESSAGE, "delta": _CHAT_MESSAGE}],
    "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "text"}]}],
    "usage": {"prompt_tokens": 1, "prompt_tokens_details": {}, "completion_tokens_details": {}},
}
_ANTHROPIC_BODY = {
    "id": "id",
    "type": "message",
    "content": [{"type": "text", "text": "text"}, {"type": "tool_use", "id": "id", "name": "name", "input": {}}],
    "usage": {"input_tokens": 1, "output_tokens": 1},
}


def _warm_up_client(client_class: Any, body: dict[str, Any], send_requests: Callable[[Any], None]) -> None:
    if current.is_sealed or entropy.import_depth:
        return
    # Another release of the SDK may reject these calls, and then works without the warm-up.
    with contextlib.suppress(Exception):
        httpx = sys.modules.get("httpx2") or sys.modules["httpx"]

        def create_response(request: Any) -> Any:
            if json.loads(request.content).get("stream"):
                return httpx.Response(200, text=f"data: {json.dumps(body)}\n\n")
            return httpx.Response(200, json=body)

        for _ in range(_ROUND_COUNT):
            http_client = httpx.Client(transport=httpx.MockTransport(create_response))
            send_requests(client_class(api_key="warm-up", http_client=http_client, max_retries=0))
        importlib.import_module("anyio._backends._asyncio")


def warm_up_openai(openai: Any) -> None:
    def send_requests(client: Any) -> None:
        client.chat.completions.create(model="model", messages=_MESSAGES)
        list(client.chat.completions.create(model="model", messages=_MESSAGES, stream=True))
        client.responses.create(model="model", input="text")

    _warm_up_client(openai.OpenAI, _OPENAI_BODY, send_requests)


def warm_up_prices(_genai_prices: Any) -> None:
    """Import the price table that Pydantic AI loads after its first response."""
    if not (current.is_sealed or entropy.import_depth):
        with contextlib.suppress(ImportError):
            importlib.import_module("genai_prices.data")


def warm_up_anthropic(anthropic: Any) -> None:
    def send_requests(client: Any) -> None:
        client.messages.create(model="model", max_tokens=1, messages=_MESSAGES)

    _warm_up_client(anthropic.Anthropic, _ANTHROPIC_BODY, send_requests)
