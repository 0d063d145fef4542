"""Agents whose state lies outside their fields, and agents that make payments."""

import asyncio
import contextvars
import enum
import functools
import hashlib
import io
import logging
import pickle
import queue
import random
import sqlite3
import time
import uuid
from pathlib import Path
from typing import Self

from perdure import Effect, RestoreContext, Transient, agent, durable, http, idempotency_key, remote, retry

GENERATOR = random.Random()


class Die(random.Random):
    def random(self) -> float:
        return super().random() * 6


DIE = Die()
SIMPLE_QUEUE = queue.SimpleQueue()
SEEDED_GENERATOR = random.Random(7)
SEMAPHORE = asyncio.Semaphore(1)
EVENT = asyncio.Event()
HASHER = hashlib.sha256()
REQUEST_ID = contextvars.ContextVar("request_id", default=0)
RATES = {"eur": [1.0], "usd": [1.1]}
DISPATCHED = []
QUEUE = asyncio.Queue()
BUFFER_LOGGER = logging.getLogger("buffer")
BUFFER_LOGGER.addHandler(logging.StreamHandler(io.StringIO()))
invoice_number = 1000


def pass_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return contextvars.copy_context().run(function, *args, **kwargs)

    return wrapper


def block_on(coroutine):
    return asyncio.run(coroutine)


def run_to_completion(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return block_on(function(*args, **kwargs))

    return wrapper


@functools.cache
def get_token() -> str:
    return str(uuid.uuid4())


@functools.lru_cache(maxsize=4)
def get_start_time(name: str) -> float:
    return time.time()


@functools.cache
def get_registry() -> list[int]:
    return []


@functools.cache
def sum_up_to(number: int) -> int:
    return number and number + sum_up_to(number - 1)


@functools.cache
def load_rates() -> dict[str, list[float]]:
    logging.getLogger("rates").warning("loading")
    return {"eur": [1.0]}


class Kind(enum.Enum):
    ORDER = 1

    def __init__(self, value: int) -> None:
        self.hits = []


@functools.singledispatch
def dispatch(value: object) -> int:
    return 0


@dispatch.register
def dispatch_int(value: int) -> int:
    DISPATCHED.append(value)
    return len(DISPATCHED)


@durable(Effect.WRITE_LOCAL)
def dispatch_value() -> int:
    return dispatch(1)


@durable(Effect.WRITE_LOCAL)
def count_hit() -> None:
    Kind.ORDER.hits.append(1)


@durable(Effect.WRITE_LOCAL)
def log_to_buffer() -> None:
    logging.getLogger("buffer").warning("line")


class Settings:
    @functools.lru_cache  # noqa: B019
    def parse(self, text: str) -> str:
        return text.upper()

    @functools.cached_property
    def session_id(self) -> str:
        return str(uuid.uuid4())


SETTINGS = Settings()


@durable(Effect.WRITE_LOCAL)
def allocate_number() -> int:
    global invoice_number
    invoice_number += 1
    return invoice_number


@durable(Effect.READ_LOCAL)
def set_request_id() -> None:
    REQUEST_ID.set(REQUEST_ID.get() + 1)


@durable(Effect.READ_LOCAL)
def read_rate(currency: str) -> float:
    return RATES[currency][0] * sum_up_to(3)


@durable(Effect.WRITE_LOCAL)
def log_line() -> None:
    logging.getLogger("file").warning("line")


@durable(Effect.READ_REMOTE)
@pass_through
async def fetch_status(url: str) -> int:
    return (await http.fetch(url)).status


@durable(Effect.READ_REMOTE)
@run_to_completion
async def get_status(url: str) -> int:
    return (await http.fetch(url)).status


@agent
class SideEffects:
    rows: Transient[list[int]] = []
    file: Transient[object] = None
    generator: Transient[random.Random] = random.Random()
    lock: Transient[asyncio.Lock | None] = None
    future: Transient[asyncio.Future[int] | None] = None

    def __init__(self, name: str) -> None:
        self.file = open("/tmp/rows", "w")  # noqa: SIM115
        logging.getLogger("file").addHandler(logging.FileHandler("/tmp/log", "w"))

    @durable(Effect.WRITE_LOCAL)
    def _append_row(self) -> None:
        self.rows.append(1)

    def change(self, kind: str) -> int:
        """Makes one change in an operation's body, and returns how many of that kind there have been."""
        file = self.file

        @durable(Effect.WRITE_LOCAL)
        def write_row() -> None:
            file.write("row\n")

        match kind:
            case "global":
                return allocate_number() - 1000
            case "transient":
                self._append_row()
                return len(self.rows)
            case "context":
                set_request_id()
                return REQUEST_ID.get()
            case "dispatch":
                return dispatch_value()
            case "enum":
                count_hit()
                return len(Kind.ORDER.hits)
            case "buffer":
                log_to_buffer()
                return BUFFER_LOGGER.handlers[0].stream.getvalue().count("line")
            case "log":
                log_line()
                return Path("/tmp/log").read_text().count("line")
        write_row()
        file.flush()
        return Path("/tmp/rows").read_text().count("row")

    def read_rate(self) -> float:
        return read_rate("eur")

    def draw(self) -> list[str]:
        blob = sqlite3.Connection(":memory:").execute("select hex(randomblob(16))").fetchone()[0]
        draws = GENERATOR.random(), GENERATOR.sample(range(10**9), 2), self.generator.random(), DIE.random()
        return [*map(str, draws), blob]

    def draw_seeded(self) -> float:
        return SEEDED_GENERATOR.random()

    async def contend(self) -> list[int]:
        self.lock, order = self.lock or asyncio.Lock(), []

        async def hold_locks(index: int) -> None:
            for lock in (SEMAPHORE, self.lock):
                async with lock:
                    await asyncio.sleep(0.001)
            order.append(index)

        await asyncio.gather(*map(hold_locks, range(3)))
        earlier, self.future = self.future, asyncio.get_running_loop().create_future()
        if earlier:
            asyncio.get_running_loop().call_soon(earlier.set_result, 3)
            order.append(await earlier)
        return order

    @pass_through
    async def double(self, number: int) -> int:
        return 2 * number

    async def call_wrapped(self, url: str) -> list[int]:
        doubled = await remote(SideEffects)(url).double(21)
        return [doubled, await fetch_status(url), await asyncio.to_thread(get_status, url)]


@agent(snapshot="every(1)")
class Caches:
    call_count: int = 0
    prefix: str = "p"

    def __init__(self, name: str) -> None: ...

    @functools.cache  # noqa: B019
    def _get_first_call_count(self) -> int:
        return self.call_count

    @functools.cache  # noqa: B019
    def _add_prefix(self, text: str) -> str:
        return self.prefix + text

    def use(self, kind: str) -> str:
        try:
            return self._use(kind)
        finally:
            self.call_count += 1

    def _use(self, kind: str) -> str:
        match kind:
            case "get_token":
                return get_token()
            case "get_start_time":
                return str(get_start_time("a"))
            case "get_registry":
                get_registry().append(1)
                return str(get_registry()[0])
            case "HASHER":
                if HASHER.digest() == hashlib.sha256().digest():
                    HASHER.update(uuid.uuid4().bytes)
                return HASHER.hexdigest()
            case "SETTINGS":
                return SETTINGS.session_id
            case "Caches._get_first_call_count":
                return str(self._get_first_call_count())
            case "Kind.ORDER":
                Kind.ORDER.hits.append(uuid.uuid4())
                return str(Kind.ORDER.hits[0])
            case "BUFFER_LOGGER":
                BUFFER_LOGGER.warning(uuid.uuid4())
                return BUFFER_LOGGER.handlers[0].stream.getvalue()[:36]
            case "SIMPLE_QUEUE":
                SIMPLE_QUEUE.put(1)
                return "put"
            case "EVENT":
                EVENT.set()
                return "set"
        QUEUE.put_nowait(SETTINGS.parse(self._add_prefix("a")))
        return str([sum_up_to(900), load_rates(), GENERATOR.random() < 1, QUEUE.get_nowait()])


class Item:
    def __init__(self, label: int) -> None:
        self.label = label


@agent(snapshot="every(1)")
class RebuiltIndex:
    labels: list[int] = []
    index: Transient[set[Item]] = set()

    def __init__(self, name: str) -> None: ...

    def on_restore(self, context: RestoreContext) -> None:
        self.index = set(map(Item, sorted(self.labels)))

    def add(self, label: int) -> list[int]:
        self.labels.append(label)
        self.index.add(Item(label))
        return [item.label for item in self.index]


@agent(snapshot="every(1)")
class PickledSets:
    """Keeps sets of every size and history, and objects that hash by identity as members and keys."""

    def __init__(self, name: str) -> None:
        self.sets = [set() for _ in range(6)]
        self.frozen = frozenset()
        self.ranks = {}

    def change(self, seed: int) -> str:
        generator = random.Random(seed)
        kinds = [Item, str, int, float, lambda number: (number, "a"), lambda number: (Item(number),)]
        for members, make in zip(self.sets, kinds, strict=True):
            members.update(make(seed * 10_000 + index) for index in range(generator.choice([0, 1, 4, 30, 600])))
            for _ in range(generator.randint(0, len(members))):
                members.pop()
        self.frozen = frozenset(self.sets[0] | self.sets[1])
        self.ranks = {item: self.ranks.get(item, seed) for item in self.sets[0]}
        assert all(member in members for members in (*self.sets, self.frozen) for member in members)
        return hashlib.sha256(repr([self.sets, self.frozen, self.ranks]).encode()).hexdigest()

    def save_snapshot(self) -> bytes:
        return pickle.dumps(self)

    @classmethod
    def load_snapshot(cls, data: bytes, context: RestoreContext) -> Self:
        return pickle.loads(data)


@durable(Effect.WRITE_REMOTE)
def pay_unpaid(url: str) -> list[str]:
    invoices = http.get(f"{url}/unpaid").json()
    for invoice in invoices:
        http.post(f"{url}/pay", json=invoice)
    return invoices


@durable(Effect.WRITE_REMOTE)
def pay_with_own_key(url: str) -> None:
    http.post(f"{url}/pay", json="own", headers={"Idempotency-Key": str(uuid.uuid4())})


@durable(Effect.WRITE_REMOTE)
def pay_in_body(url: str, invoice: str) -> None:
    http.post(f"{url}/pay", json=invoice)


@durable(Effect.READ_REMOTE)
def poll(url: str) -> int:
    with retry.policy(retry.immediate().max_retries(3), when=retry.status_in(503)):
        return http.get(f"{url}/poll").status


@agent(snapshot="every(3)")
class Invoices:
    selected: str = ""

    def __init__(self, name: str) -> None: ...

    def select(self, invoice: str) -> None:
        self.selected = invoice

    def pay(self, url: str, invoice: str, style: str) -> None:
        """Pays `invoice`, or the selected one if it is empty."""
        invoice = invoice or self.selected
        if style == "body":
            pay_in_body(url, invoice)
        elif style == "generated":
            http.post(f"{url}/pay", json=invoice, headers={"Idempotency-Key": idempotency_key()})
        elif style == "drawn":
            http.post(f"{url}/pay", json=invoice, headers={"Idempotency-Key": str(random.getrandbits(64))})
        else:
            http.post(f"{url}/pay", json=invoice)

    def pay_first_unpaid(self, url: str) -> None:
        invoice = http.get(f"{url}/unpaid").json()[0]
        http.post(f"{url}/pay", json=invoice, headers={"Idempotency-Key": idempotency_key()})

    def pay_equal_amounts(self, url: str) -> None:
        for _ in range(2):
            pay_in_body(url, "equal")
            http.post(f"{url}/pay", json="equal")

    def pay_unpaid(self, url: str) -> list[str]:
        return pay_unpaid(url)

    def pay_with_own_key(self, url: str) -> None:
        pay_with_own_key(url)

    def poll(self, url: str) -> int:
        return poll(url)
