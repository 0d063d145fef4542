from perdure import agent, query, remote, send, start


@agent(snapshot="every(7)")
class Account:
    """Starts with 1,000. `moves` has the id of each transfer that reached it, with the signed amount."""

    balance: int = 1000
    moves: list[tuple[str, int]] = []

    def __init__(self, name: str) -> None: ...

    def change(self, transfer: str, amount: int) -> int:
        self.balance += amount
        self.moves.append((transfer, amount))
        return self.balance

    def pay(self, transfer: str, to: str, amount: int) -> None:
        """Pays one way, so two accounts can pay each other at the same time."""
        self.change(transfer, -amount)
        send(remote(Account)(to).change, transfer, amount)

    def statement(self) -> tuple[int, list[tuple[str, int]]]:
        return self.balance, self.moves

    @query
    def peek(self) -> int:
        return self.balance


@agent(snapshot="every(5)")
class Teller:
    def __init__(self, name: str) -> None: ...

    def transfer(self, transfer: str, source: str, to: str, amount: int) -> None:
        remote(Account)(source).change(transfer, -amount)
        start(remote(Account)(to).change, transfer, amount).result()
