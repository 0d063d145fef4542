import asyncio
import time
from dataclasses import dataclass
from decimal import Decimal

from perdure import Future, RemoteError, agent, agent_id, http, oplog_commit, principal, race, remote, send, start


@dataclass
class Quote:
    price: Decimal
    tags: frozenset[str]


class Absent:
    """The signatures of an agent type that is not deployed."""

    def __init__(self, name: str) -> None: ...

    def ping(self) -> int: ...


@agent
class Callee:
    seen: list[int] = []

    def __init__(self, name: str, *, region: str = "eu") -> None: ...

    def add(self, n: int) -> list[int]:
        self.seen.append(n)
        return self.seen

    def quote(self, price: Decimal, *, tags: frozenset[str] = frozenset()) -> Quote:
        return Quote(price * 2, tags)

    def fail(self) -> None:
        raise KeyError("no such thing")

    def who(self) -> list[object]:
        return [agent_id(), principal().to_json()]

    async def fetch(self, url: str) -> str:
        return http.get(url).json()["path"]


@agent(snapshot="every(1)")
class Caller:
    friend: Callee | None = None
    later: Future[Quote] | None = None

    def __init__(self, name: str) -> None: ...

    def each_way(self, to: str) -> list[int]:
        callee = remote(Callee)(to)
        callee.add(1)
        send(callee.add, 2)
        third = start(callee.add, 3)
        callee.add(4)
        return third.result()

    def typed(self, to: str) -> str:
        return repr(remote(Callee)(to, region="us").quote(Decimal("1.10"), tags=frozenset("a")))

    def errors(self, to: str) -> list[str]:
        callee, found = remote(Callee)(to), []
        for attempt in (callee.fail, start(callee.fail).result, remote(Absent)(to).ping, lambda: callee.add("1")):
            try:
                attempt()
            except RemoteError as error:
                found.append(f"{error.code} {error}")
            except TypeError as error:
                found.append(f"TypeError {error}")
        return found

    def who(self, to: str, phantom: str | None = None) -> list[object]:
        return remote(Callee, phantom=phantom)(to).who()

    def keep(self, to: str) -> None:
        self.friend = remote(Callee)(to)
        self.later = start(self.friend.quote, Decimal("2.5"))

    def use(self) -> str:
        return f"{self.friend.add(9)} {self.later.result()}"

    async def gather(self, to: list[str], url: str) -> list[str]:
        first = start(remote(Callee)(to[0]).fetch, f"{url}/0")
        return await asyncio.gather(first, *(remote(Callee)(n).fetch(f"{url}/{i}") for i, n in enumerate(to) if i))

    def fastest(self, to: list[str], url: str) -> str:
        return race([start(remote(Callee)(n).fetch, f"{url}/{i}") for i, n in enumerate(to)]).result()

    def barrier(self, replicas: int) -> int:
        return oplog_commit(replicas)


@agent
class Relay:
    runs: int = 0

    def __init__(self, name: str) -> None: ...

    def relay(self, route: list[str], gate: str = "") -> str:
        """Calls along `route`. A name that ends in `!` is reached one way."""
        self.runs += 1
        if gate:
            http.get(gate)
        if not route:
            time.sleep(0.01)
            return "end"
        relay = remote(Relay)(route[0].rstrip("!")).relay
        try:
            return send(relay, route[1:]) or "sent" if route[0].endswith("!") else relay(route[1:])
        except RemoteError as error:
            return f"{error.code}: {error}"

    def count(self) -> int:
        return self.runs
