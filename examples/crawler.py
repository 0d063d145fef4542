"""Crawls one site, several pages at a time, into a SQLite index. A crash loses no page that had arrived.

perdure run examples/crawler.py 'Crawler("https://example.com/").crawl(limit=50)'
perdure run examples/crawler.py 'Crawler("https://example.com/").search("domain")'
"""

import asyncio
import contextlib
import re
import sqlite3
from collections import Counter
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin, urlsplit

from perdure import agent, http

SCHEMA = """
create table pages (url text primary key, outcome text);
create index waiting on pages (outcome);
create table words (word text, url text, count integer, primary key (word, url));
"""


class Page(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.words: Counter[str] = Counter()
        self._in_code = False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._in_code = tag in ("script", "style")
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)

    def handle_endtag(self, tag: str) -> None:
        self._in_code = False

    def handle_data(self, data: str) -> None:
        if not self._in_code:
            self.words.update(re.findall(r"\w+", data.casefold()))


@agent(snapshot="default")
class Crawler:
    site: str
    index: sqlite3.Connection

    def __init__(self, site: str) -> None:
        self.site = site
        self.index = sqlite3.connect(":memory:")
        self.index.executescript(SCHEMA)
        with self.index:
            self._add_link(site, "")

    async def crawl(self, limit: int = 100, parallel: int = 8) -> int:
        """Visit up to `limit` more pages, and return the number visited."""
        visited = 0
        pending_query = "select url from pages where outcome is null order by rowid limit ?"
        while urls := self.index.execute(pending_query, (max(0, min(parallel, limit - visited)),)).fetchall():
            await asyncio.gather(*(self._visit_page(url) for (url,) in urls))
            visited += len(urls)
        return visited

    def search(self, word: str) -> list[str]:
        """Return the pages that contain `word`, ordered by its frequency."""
        found = self.index.execute("select url from words where word = ? order by count desc, url", (word.casefold(),))
        return [url for (url,) in found]

    async def _visit_page(self, url: str) -> None:
        try:
            response = await http.fetch(url, timeout=30, follow_redirects=False)
        except http.Error as error:
            outcome, page = str(error), Page("")
        else:
            is_html = response.status == 200 and "html" in response.headers.get("content-type", "")
            outcome, page = str(response.status), Page(response.text if is_html else "")
            page.links += response.headers.get_all("location")
        with self.index:
            self.index.execute("update pages set outcome = ? where url = ?", (outcome, url))
            self.index.executemany("insert into words values (?, ?, ?)", [(w, url, n) for w, n in page.words.items()])
            for link in page.links:
                self._add_link(url, link)

    def _add_link(self, base: str, link: str) -> None:
        with contextlib.suppress(ValueError):
            parts = urlsplit(urldefrag(urljoin(base, link)).url)
            if parts.scheme in ("http", "https") and parts.netloc == urlsplit(self.site).netloc:
                url = parts._replace(path=parts.path or "/").geturl()
                self.index.execute("insert or ignore into pages values (?, null)", (url,))
