"""Seeded transfers between the accounts of the `teamwork` guest, and the audit that each happened once."""

import random
from typing import NamedTuple

from perdure_conformance.waiting import wait_until_async

ACCOUNTS = [f"account-{n}" for n in range(6)]
OPENING_BALANCE = 1000


class Transfer(NamedTuple):
    id: str
    source: str
    to: str
    amount: int
    #: None if the source pays one way.
    teller: str | None

    def method(self, host):
        """A handle and its arguments, for a Host or a Client. Call it or `send` it, as often as need be."""
        if self.teller:
            return host.agent("Teller", self.teller).transfer.with_key(self.id), self[:4]
        return host.agent("Account", self.source).pay.with_key(self.id), (self.id, self.to, self.amount)

    def call(self, host):
        method, arguments = self.method(host)
        return method(*arguments)


def generate_transfers(seed, count):
    rng = random.Random(seed)
    return [
        Transfer(f"{seed}-{n}", *rng.sample(ACCOUNTS, 2), rng.randint(1, 99), rng.choice([None, "a", "b", "c"]))
        for n in range(count)
    ]


async def audit_accounts(host, made):
    """Waits for the transfers still on their way. Each must have left one account and reached another, once."""

    async def has_all_statements():
        found = {name: await host.agent("Account", name).statement() for name in ACCOUNTS}
        return sum(len(moves) for _, moves in found.values()) >= 2 * len(made) and found

    found = await wait_until_async(has_all_statements)
    assert sum(balance for balance, _ in found.values()) == OPENING_BALANCE * len(ACCOUNTS)
    expected = [(t.source, t.id, -t.amount) for t in made] + [(t.to, t.id, t.amount) for t in made]
    assert sorted((name, *move) for name, (_, moves) in found.items() for move in moves) == sorted(expected)
