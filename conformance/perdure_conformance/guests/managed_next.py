"""The revision that follows `managed.py`."""

from dataclasses import dataclass
from typing import Self

from perdure import MultipartSnapshot, RestoreContext, agent


@dataclass
class Wallet:
    balance: int = 0


@agent(snapshot="every(1)")
class Savings:
    balance: int = 0

    def __init__(self, name: str) -> None: ...

    def deposit(self, amount: int) -> None:
        self.balance += amount


@agent(snapshot="every(1)")
class NestedSavings:
    wallet: Wallet = Wallet()

    def __init__(self, name: str) -> None: ...

    def deposit(self, amount: int) -> None:
        self.wallet.balance += amount


@agent
class Converted:
    def __init__(self, name: str, dollars: int = 0) -> None:
        self.dollars = dollars

    def deposit(self, amount: int) -> int:
        self.dollars += amount
        return self.dollars

    def save_snapshot(self) -> bytes:
        return str(self.dollars).encode()

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        return cls("", int(data))

    @classmethod
    def convert_snapshot(cls, snapshot: MultipartSnapshot, context: RestoreContext) -> Self:
        return cls("", snapshot.state["dollars"])


@agent
class Extended:
    count: int = 0
    label: str | None

    def __init__(self, name: str, region: str = "eu") -> None:
        self.label = region

    def add(self) -> int:
        self.count += 1
        return self.count
