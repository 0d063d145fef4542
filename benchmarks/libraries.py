"""The memory and the first-call cost of agents that use the OpenAI SDK, against a loopback server."""

import asyncio
import json
import os
import statistics
import sys

from measuring import APPS, measure_seconds, pss_mb, report, scratch_host

from perdure_conformance.server import Reply, Server

AGENT_COUNT = 10 if "--quick" in sys.argv else 100
COMPLETION = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "model",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Paris"}}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10},
}


async def measure_agents(url: str) -> None:
    async with scratch_host(APPS / "completions.py") as host:
        await host.admin.set_secret("openai", "a dummy key", ["127.0.0.1"])
        # The first agent pays for the host's own lazy imports, and for the pages that all instances share.
        await host.agent("Assistant", "warm-up", url).ask("Which city?")
        initial_mb = pss_mb()
        start_seconds, first_seconds, second_seconds = [], [], []
        for number in range(AGENT_COUNT):
            assistant = host.agent("Assistant", str(number), url)
            start_seconds.append(await measure_seconds(assistant.start()))
            first_seconds.append(await measure_seconds(assistant.ask("Which city?")))
            second_seconds.append(await measure_seconds(assistant.ask("Which city?")))
        memory_mib = (pss_mb() - initial_mb) * 1e6 / 2**20 / AGENT_COUNT
    start, first, second = map(statistics.median, (start_seconds, first_seconds, second_seconds))
    report("an agent's own memory after two OpenAI calls (PSS)", memory_mib, "MiB")
    report("creating the agent and its client", start * 1e3, "ms")
    report("its first OpenAI call", first * 1e3, "ms")
    report("its second OpenAI call", second * 1e3, "ms")
    report("the first call relative to the second", first / second, "x")


if __name__ == "__main__":
    os.environ["PERDURE_SECRET_KEY"] = "a key that only this benchmark uses"
    with Server() as server:
        reply = Reply(json.dumps(COMPLETION).encode(), headers={"Content-Type": "application/json"})
        server.routes["/chat/completions"] = lambda request: reply
        asyncio.run(measure_agents(server.url))
