"""A chat agent that calls tools, for any OpenAI-compatible endpoint. Replay repeats no completion request.

perdure secret set openai --for api.openai.com
perdure run examples/tool_calls.py 'Chat("ada").ask("Note that the review is in 10 days. What date is that?")'

Kill the command while it runs and repeat it: the responses that had arrived are replayed from the oplog.
For another endpoint or model, use `perdure config set llm_url URL` and `perdure config set llm_model NAME`.
"""

import json
from datetime import date, timedelta
from typing import Any

from perdure import agent, config, http, retry, secret

MAX_ROUNDS = 10
BACKOFF_POLICY = retry.exponential("1s").clamp("1s", "1m").jitter().max_retries(8)
IS_OVERLOADED = retry.status_in(429) | retry.status_between(500, 599)


def describe_tool(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    describe_tool("date_in", "The date that is a number of days from today.", days="integer"),
    describe_tool("add_note", "Keep a note for the user.", text="string"),
]


def request_completion(messages: list[dict[str, Any]]) -> dict[str, Any]:
    with retry.policy(BACKOFF_POLICY, when=IS_OVERLOADED):
        response = http.post(
            config("llm_url", "https://api.openai.com/v1").rstrip("/") + "/chat/completions",
            headers={"Authorization": f"Bearer {secret('openai')}"},
            json={"model": config("llm_model", "gpt-4o-mini"), "messages": messages, "tools": TOOLS},
        )
    message: dict[str, Any] = response.raise_for_status().json()["choices"][0]["message"]
    return message


@agent(snapshot="every(10)")
class Chat:
    history: list[dict[str, Any]] = []
    notes: list[str] = []

    def __init__(self, user: str) -> None: ...

    def ask(self, question: str) -> str:
        # Only a complete turn is added to the history, so a failed one leaves no tool call without a result.
        turn: list[dict[str, Any]] = [{"role": "user", "content": question}]
        for _ in range(MAX_ROUNDS):
            turn.append(message := request_completion(self.history + turn))
            if not message.get("tool_calls"):
                self.history += turn
                return message.get("content") or ""
            for call in message["tool_calls"]:
                turn.append({"role": "tool", "tool_call_id": call["id"], "content": self._call_tool(call["function"])})
        raise RuntimeError(f"the model was still calling tools after {MAX_ROUNDS} rounds")

    def list_notes(self) -> list[str]:
        return self.notes

    def _call_tool(self, call: dict[str, str]) -> str:
        try:
            match call["name"], json.loads(call["arguments"]):
                case "date_in", {"days": int(days)}:
                    return str(date.today() + timedelta(days))
                case "add_note", {"text": str(text)}:
                    self.notes.append(text)
                    return "noted"
        except (ValueError, OverflowError) as error:
            return f"error: {error}"
        return "error: no such tool, or wrong arguments"
