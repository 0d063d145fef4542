"""`perdure conformance --database`."""

import re

from perdure_conformance.command import Command
from perdure_conformance.postgres import query

SCHEMAS = "SELECT nspname FROM pg_namespace ORDER BY 1"


def test_a_database_is_checked_and_left_as_it_was(postgres, tmp_path):
    before = query(postgres.url, SCHEMAS)
    with Command(tmp_path / "data", tmp_path) as command:
        done = command("conformance", "--database", postgres.url, "--rule=O1")
    assert re.search(r"^O1 .* passed ", done.stdout, re.M)
    assert query(postgres.url, SCHEMAS) == before
