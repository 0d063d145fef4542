"""An order as a saga: reserve, charge, wait for a person's approval, ship. A failure or timeout is compensated.

perdure serve examples/orders.py
perdure config set shop_url https://shop.example
perdure call 'Stock("tea").restock(10)'
perdure call --send 'Order("1001").place("tea", 2)'
perdure call 'Order("1001").status()'
perdure promise complete ID true
"""

from dataclasses import dataclass

from perdure import Promise, agent, config, http, query, remote, saga

TWO_DAYS = 2 * 24 * 3600


class Declined(Exception):
    pass


@dataclass
class Status:
    step: str = "new"
    #: The id of the promise to complete with true or false.
    approval: str | None = None


def post(path: str, **fields: object) -> str:
    """POST to the shop. The host adds an Idempotency-Key, so the shop can deduplicate retries after a crash."""
    response = http.post(config("shop_url", "") + path, json=fields)
    if response.status >= 400:
        raise Declined(f"{path} answered {response.status}")
    return response.text


@agent(snapshot="default")
class Stock:
    count: int = 0

    def __init__(self, sku: str) -> None: ...

    def restock(self, quantity: int) -> int:
        self.count += quantity
        return self.count

    def reserve(self, quantity: int) -> None:
        if not 0 < quantity <= self.count:
            raise ValueError(f"cannot reserve {quantity} of {self.count}")
        self.count -= quantity

    @query
    def available(self) -> int:
        return self.count


@agent
class Order:
    number: str
    progress: Status = Status()

    def __init__(self, number: str) -> None:
        self.number = number

    def place(self, sku: str, quantity: int, patience_seconds: float = TWO_DAYS) -> str:
        if self.progress.step != "new":
            raise ValueError(f"order {self.number} has been placed already")
        stock = remote(Stock)(sku)
        try:
            with saga() as undo:
                stock.reserve(quantity)
                undo(stock.restock, quantity)

                receipt = post("/charge", order=self.number)
                undo(post, "/refund", receipt=receipt)

                approval = Promise[bool]()
                self.progress = Status("awaiting approval", approval.id)
                if not approval.result(timeout=patience_seconds):
                    raise Declined("it was rejected")

                self.progress = Status("shipping")
                post("/ship", order=self.number)
        except Exception as error:
            self.progress = Status(f"cancelled: {error}")
        else:
            self.progress = Status("shipped")
        return self.progress.step

    @query
    def status(self) -> Status:
        return self.progress
