"""An agent whose state is typed fields, a SQLite database and a cache that is rebuilt.

perdure run examples/library.py 'Library("city").add("Dune", 1965)' 'Library("city").add("Emma", 1815)'
perdure run examples/library.py 'Library("city").lend("dune")' 'Library("city").older_than(1900)'
perdure agent oplog 'Library("city")'
"""

import sqlite3
from collections import Counter

from perdure import RestoreContext, Transient, agent


@agent(snapshot="every(2)")
class Library:
    loans: Counter[str] = Counter()
    db: sqlite3.Connection
    titles: Transient[dict[str, str]] = {}

    def __init__(self, branch: str) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table books (title text primary key, year integer)")

    def on_restore(self, context: RestoreContext) -> None:
        self.titles = {title.casefold(): title for (title,) in self.db.execute("select title from books")}

    def add(self, title: str, year: int) -> int:
        with self.db:
            self.db.execute("insert or replace into books values (?, ?)", (title, year))
        self.titles[title.casefold()] = title
        return len(self.titles)

    def lend(self, title: str) -> int:
        known = self.titles[title.casefold()]
        self.loans[known] += 1
        return self.loans[known]

    def older_than(self, year: int) -> list[str]:
        return [title for (title,) in self.db.execute("select title from books where year < ?", (year,))]
