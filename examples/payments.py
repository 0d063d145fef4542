"""Pays invoices one by one. `make demo` kills its host half way."""

import time
import uuid

from perdure import agent, http


@agent
class Payer:
    receipts: list[str] = []

    def __init__(self, name: str) -> None: ...

    def pay(self, bank_url: str, invoices: int) -> list[str]:
        for invoice in range(1, invoices + 1):
            reference = uuid.uuid4().hex[:6]
            http.post(bank_url, json={"invoice": invoice, "reference": reference})
            self.receipts.append(reference)
            time.sleep(0.4)
        return self.receipts
