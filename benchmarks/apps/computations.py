import hashlib
import json
import re
import sqlite3
from collections import Counter

from perdure import agent


@agent
class Computer:
    def loop(self) -> int:
        return sum(number * number % 7 for number in range(2_000_000))

    def words(self) -> int:
        text = " ".join(f"word{number % 5000}" for number in range(300_000))
        return len(Counter(re.findall(r"\w+", text)))

    def json(self) -> int:
        rows = [{"id": number, "name": f"row {number}", "tags": ["a", "b"]} for number in range(100_000)]
        return len(json.loads(json.dumps(rows)))

    def sqlite(self) -> int:
        database = sqlite3.connect(":memory:")
        database.execute("CREATE TABLE t (n INTEGER, name TEXT UNIQUE)")
        database.executemany("INSERT INTO t VALUES (?, ?)", ((n, f"row {n}") for n in range(100_000)))
        total: int = database.execute("SELECT sum(n) FROM t").fetchone()[0]
        database.close()
        return total

    def sha256(self) -> str:
        return hashlib.sha256(bytes(32 << 20)).hexdigest()
