import openai

from perdure import agent, secret


@agent
class Assistant:
    llm: openai.OpenAI
    transcript: str = ""

    def __init__(self, user: str) -> None:
        self.llm = openai.OpenAI(api_key=secret("openai"))

    def ask(self, question: str) -> str:
        prompt = f"{self.transcript}User: {question}\n"
        answer = self.llm.responses.create(model="gpt-4o-mini", input=prompt).output_text
        self.transcript = f"{prompt}Assistant: {answer}\n"
        return answer
