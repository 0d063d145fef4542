"""A support chat, with one agent for each conversation. README.md says how to run it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import openai
from pydantic import BaseModel, Field

from perdure import Promise, agent, config, query, secret

MAX_TOOL_ROUNDS = 8


class LookUpOrder(BaseModel):
    """Returns the amount, in cents, that can still be refunded for an order."""

    order_id: str


class RefundOrder(BaseModel):
    """Refunds part of an order, once a person has approved it."""

    order_id: str
    amount_cents: int = Field(gt=0)


TOOLS = [openai.pydantic_function_tool(tool) for tool in (LookUpOrder, RefundOrder)]


@dataclass
class Event:
    kind: Literal["text", "approval", "tool"]
    text: str
    #: For an approval, the promise that takes true or false.
    promise_id: str | None = None


@agent(snapshot="every(10)")
class Support:
    messages: list[Any] = []
    refundable_cents: dict[str, int] = {"A-1": 2500}

    def __init__(self, conversation: str) -> None:
        pass

    def ask(self, question: str) -> Iterator[Event]:
        """Answers `question`, and runs the tools that the model calls."""
        client = openai.OpenAI(api_key=secret("openai"), base_url=config("base_url"))
        turn: list[Any] = [{"role": "user", "content": question}]
        try:
            for _ in range(MAX_TOOL_ROUNDS):
                turn.append(reply := {"role": "assistant", "content": ""})
                with client.chat.completions.stream(
                    model=config("model", "gpt-5-mini"), messages=[*self.messages, *turn[:-1]], tools=TOOLS
                ) as stream:
                    for event in stream:
                        if event.type == "content.delta":
                            yield Event("text", event.delta)
                            reply["content"] += event.delta
                    tool_calls = stream.get_final_completion().choices[0].message.tool_calls
                if not tool_calls:
                    return
                for call in tool_calls:
                    result = yield from self._run_tool(call.function.parsed_arguments)
                    # A call and its result are added together, since the model rejects a history with only the call.
                    function = {"name": call.function.name, "arguments": call.function.arguments}
                    turn += [
                        {
                            "role": "assistant",
                            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
                        },
                        {"role": "tool", "tool_call_id": call.id, "content": result},
                    ]
                    yield Event("tool", result)
        finally:
            # This also runs for the stop button, so the conversation keeps the partial answer.
            self.messages += [message for message in turn if message.get("content") != ""]

    def _run_tool(self, tool: object) -> Generator[Event, None, str]:
        if not isinstance(tool, LookUpOrder | RefundOrder) or tool.order_id not in self.refundable_cents:
            return "There is no such order."
        refundable_cents = self.refundable_cents[tool.order_id]
        if isinstance(tool, LookUpOrder) or tool.amount_cents > refundable_cents:
            return f"{refundable_cents} cents of {tool.order_id} can be refunded."
        approval = Promise[bool]()
        yield Event("approval", f"Refund {tool.amount_cents} cents of {tool.order_id}?", approval.id)
        if not approval.result():
            return "The refund was declined."
        self.refundable_cents[tool.order_id] -= tool.amount_cents
        return f"Refunded {tool.amount_cents} cents of {tool.order_id}."

    @query
    def list_messages(self) -> list[dict[str, Any]]:
        """Returns the messages of the finished turns."""
        return [message for message in self.messages if message.get("content")]
