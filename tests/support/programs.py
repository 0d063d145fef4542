"""Generates agent programs that use state of every kind, for comparing an undisturbed run with a recovered one."""

import random
import re
import textwrap

PRELUDE = """
import asyncio, contextvars, decimal, functools, hashlib, itertools, logging, random, sqlite3, uuid
from dataclasses import dataclass

from perdure import Effect, Transient, agent, durable, http


class Item:
    def __init__(self, label):
        self.label = label

    def get_label(self):
        return self.label


class SlottedItem:
    __slots__ = ("label",)

    def __init__(self, label):
        self.label = label


@dataclass(eq=False)
class Record:
    label: str


class Sequence:
    last = 0

    def advance(self):
        Sequence.last += 1
        return Sequence.last


def count_up():
    for number in range(10**6):
        yield number


CATALOG = [Item(f"catalog-{index}") for index in range(12)]
SEQUENCE = Sequence()
SEMAPHORE = asyncio.Semaphore(2)
QUEUE = asyncio.Queue()
REQUEST_ID = contextvars.ContextVar("request_id", default=0)
HASHER = hashlib.sha256()
UNSEEDED = random.Random()
SEEDED = random.Random(7)
generators = []
invoice_number = 1000
history = []


@functools.cache
def get_token():
    return str(uuid.uuid4())


@functools.lru_cache(maxsize=8)
def compute_fibonacci(index):
    return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)


@functools.cache
def get_registry():
    return []


def allocate_number():
    global invoice_number
    invoice_number += 1
    return invoice_number


def post(url, value):
    return http.post(url, json=value).json()["body"]


@durable(Effect.WRITE_REMOTE)
def post_in_body(url: str, count: int) -> list[str]:
    garbage = [[Item(index)] * index for index in range(count * 20)]
    return [post(url, item.label) for item in {Item(f"body-{index}") for index in range(count)} if garbage]


@durable(Effect.WRITE_REMOTE)
def post_invoice(url: str) -> str:
    return post(url, allocate_number())


@durable(Effect.READ_LOCAL)
def advance_sequence() -> int:
    return SEQUENCE.advance()


@durable(Effect.READ_LOCAL)
def set_request_id(value: int) -> None:
    REQUEST_ID.set(REQUEST_ID.get() + value)


@durable(Effect.READ_LOCAL)
def update_hasher(text: str) -> None:
    HASHER.update(text.encode())


@durable(Effect.READ_LOCAL)
def read_token() -> str:
    return get_token()


@durable(Effect.READ_LOCAL)
def draw_numbers() -> list[float]:
    return [UNSEEDED.random(), random.random()]


@durable(Effect.WRITE_REMOTE)
async def post_all(url: str, count: int) -> int:
    async def post_one(index):
        async with SEMAPHORE:
            return (await http.fetch(f"{url}?index={index}")).status

    return sum(await asyncio.gather(*map(post_one, range(count))))


class Base:
    names: set[str] = set()
    numbers: set[int] = set()
    records: set[Record] = set()
    ordered: list[Record] = []
    token: str = ""
    lock: Transient[asyncio.Lock | None] = None

    def __init__(self, name: str) -> None:
        pass
"""

# Each is a block of an async method, with `url` and the list `out` in scope. `N` stands for a seeded number.
# These leave no state outside the agent's fields, so snapshots are taken.
SNAPSHOT_BLOCKS = [
    "out += [post(url, item.label) for item in {Item(f'item-{i}') for i in range(N)}]",
    "out += [item.label for item in {SlottedItem(i) for i in range(5 * N)}]",
    "labels = {object(): i for i in range(3 * N)}\nout += [labels[key] for key in set(labels)]",
    "out += [function() for function in {lambda i=i: i for i in range(3 * N)}]",
    "out += [method() for method in {Item(i).get_label for i in range(3 * N)}]",
    "out += [error.args[0] for error in {ValueError(i) for i in range(3 * N)}]",
    "out += [next(generator) for generator in {(j for j in [i]) for i in range(3 * N)}]",
    "out += [job() for job in {functools.partial(abs, -i) for i in range(3 * N)}]",
    "out += [item.label for item in set(CATALOG[:N + 3])]",
    "out.append(post(url, repr(Item(N))))",
    "self.names |= {f'name-{len(self.names)}-{i}' for i in range(4 * N)}\nout += self.names",
    "self.names -= set(sorted(self.names)[:N])\nout += self.names",
    "self.numbers |= {i * 64 - 1 for i in range(5 * N)} | {0}\nout += [self.numbers.pop(), *self.numbers]",
    "self.numbers -= set(sorted(self.numbers)[::2])\nout += self.numbers",
    "self.records |= {Record(f'r-{len(self.records)}-{i}') for i in range(N)}\nout += [r.label for r in self.records]",
    "self.ordered += [Record(str(i)) for i in range(N)]\nout += [r.label for r in set(self.ordered)]",
    "out += post_in_body(url, N)",
    "out.append(await post_all(url, N))",
    "out.append(compute_fibonacci(10 * N))",
    "out.append(post(url, [len(draw_numbers()), UNSEEDED.random() < 1]))\nprint(UNSEEDED.random())",
    """
    self.lock = self.lock or asyncio.Lock()
    async def hold_lock(index):
        async with self.lock, SEMAPHORE:
            await asyncio.sleep(0)
            out.append(index)
    await asyncio.gather(*map(hold_lock, range(N + 1)))
    """,
    """
    with open("/tmp/log", "a") as file:
        @durable(Effect.WRITE_LOCAL)
        def write_row(index: int) -> None:
            file.write(f"row {index}\\n")
        file.write("header\\n")
        for index in range(N):
            write_row(index)
    with open("/tmp/log") as file:
        out.append(file.read())
    """,
    """
    items, seen = [Item(i) for i in range(3 * N)], []
    @durable(Effect.READ_LOCAL)
    def count_distinct() -> int:
        return len(set(items[::2]))
    out += [count_distinct(), *(item.label for item in set(items))]
    """,
    """
    total, numbers = 0, count_up()
    @durable(Effect.READ_LOCAL)
    def add_next() -> None:
        nonlocal total
        total += next(numbers)
    for _ in range(N):
        add_next()
    out += [total, next(numbers)]
    """,
    """
    database = sqlite3.connect(":memory:")
    database.execute("create table rows (value)")
    @durable(Effect.WRITE_LOCAL)
    def insert_row() -> None:
        database.execute("insert into rows values (N)")
    insert_row()
    out += database.execute("select sum(value) from rows").fetchone()
    """,
    "set_request_id(N)\nout.append(REQUEST_ID.get())",
    """
    @durable(Effect.READ_LOCAL)
    def set_precision() -> None:
        decimal.getcontext().prec = N + 2
    set_precision()
    out.append(str(decimal.Decimal(1) / 7))
    """,
]
# These change state that no snapshot holds, so saves must be refused from then on.
GLOBAL_BLOCKS = [
    "out.append(post_invoice(url))",
    "out.append(allocate_number())",
    "out.append(advance_sequence())",
    "update_hasher('N')\nout.append(HASHER.hexdigest())",
    "self.token = self.token or read_token()\nout.append(self.token == get_token())",
    "get_registry().append(N)\nout += get_registry()",
    "history.append(Item(len(history)))\nout += [item.label for item in set(history)]",
    "generators[:] = generators or [count_up()]\nout.append(next(generators[0]))",
    "QUEUE.put_nowait(N)\nout.append(QUEUE.qsize())",
    "out.append(SEEDED.random())",
]
METHOD_COUNT = 4


def generate_app(seeds):
    """Returns an app's source, with two agent types for each seed: `Plain<seed>`, and `Saved<seed>` with snapshots."""
    source = [PRELUDE]
    for seed in seeds:
        generator = random.Random(seed)
        # Consecutive seeds cover every block.
        required = [
            SNAPSHOT_BLOCKS[(seed * METHOD_COUNT + index) % len(SNAPSHOT_BLOCKS)] for index in range(METHOD_COUNT)
        ]
        source.append(f"@agent\nclass Plain{seed}(Base):")
        for index, block in enumerate(required):
            blocks = [block, *generator.choices(SNAPSHOT_BLOCKS, k=3)]
            if index == METHOD_COUNT - 1:
                blocks += [GLOBAL_BLOCKS[seed % len(GLOBAL_BLOCKS)]]
            generator.shuffle(blocks)
            lines = ["out = []", *(_fill_block(block, generator) for block in blocks), "return repr(out)"]
            body = textwrap.indent("\n".join(lines), " " * 8)
            source.append(f"    async def step{index}(self, url: str) -> str:\n{body}\n")
        policy = f"every({generator.randint(1, 3)})"
        source.append(f'@agent(snapshot="{policy}")\nclass Saved{seed}(Plain{seed}):\n    pass\n')
    return "\n".join(source)


def _fill_block(block, generator):
    return re.sub(r"\bN\b", str(generator.randint(1, 6)), textwrap.dedent(block).strip())
