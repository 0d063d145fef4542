"""An agent that calls the OpenAI SDK."""

import openai

from perdure import agent, secret


@agent
class Assistant:
    client: openai.OpenAI

    def __init__(self, name: str, url: str) -> None:
        self.client = openai.OpenAI(base_url=url, api_key=secret("openai"))

    def start(self) -> None:
        pass

    def ask(self, question: str) -> str | None:
        completion = self.client.chat.completions.create(
            model="model", messages=[{"role": "user", "content": question}]
        )
        return completion.choices[0].message.content
