"""A support agent that uses the OpenAI and Stripe SDKs as they are. It needs `pip install openai stripe`.

perdure secret set openai --for api.openai.com
perdure secret set stripe --for api.stripe.com
perdure run examples/refunds.py 'Ticket("ch_123").handle("The lamp arrived broken.")'

Kill the command while it runs and repeat it: a completion that had arrived is replayed, and the refund is made once.
For other endpoints, use `perdure config set openai_url URL` and `perdure config set stripe_url URL`.
"""

import openai
import pydantic
import stripe

from perdure import agent, config, secret


class Decision(pydantic.BaseModel):
    should_refund: bool
    reply: str


@agent(snapshot="every(10)")
class Ticket:
    charge_id: str
    llm: openai.OpenAI
    payments: stripe.StripeClient
    refund_id: str | None = None

    def __init__(self, charge_id: str) -> None:
        self.charge_id = charge_id
        self.llm = openai.OpenAI(api_key=secret("openai"), base_url=config("openai_url", "https://api.openai.com/v1"))
        self.payments = stripe.StripeClient(
            secret("stripe"), base_addresses={"api": config("stripe_url", "https://api.stripe.com")}
        )

    def handle(self, complaint: str) -> str:
        completion = self.llm.chat.completions.parse(
            model="gpt-4o-mini",
            messages=[
                {"role": "system", "content": "Refund damaged goods only, and write a short reply."},
                {"role": "user", "content": complaint},
            ],
            response_format=Decision,
        )
        decision = completion.choices[0].message.parsed
        if decision is None:
            return "A colleague will get back to you."
        if decision.should_refund and self.refund_id is None:
            self.refund_id = self.payments.v1.refunds.create({"charge": self.charge_id}).id
        return decision.reply
