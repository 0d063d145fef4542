"""A bystander, and an agent with a large pydantic model."""

from hogs import Bystander as Bystander
from pydantic import BaseModel

from perdure import agent


class Line(BaseModel):
    sku: str
    count: int


class Order(BaseModel):
    lines: list[Line] = []


@agent(snapshot="every(1)")
class Basket:
    order: Order = Order()

    def __init__(self, name: str) -> None: ...

    def replace(self, order: Order) -> Order:
        self.order = order
        return order
