import importlib.util
import os

import pytest

from perdure_conformance.postgres import Postgres, find_binary_directory, fresh_schema


@pytest.fixture(scope="session")
def needs_postgres():
    if find_binary_directory() is None or importlib.util.find_spec("psycopg") is None:
        reason = 'this needs the PostgreSQL server programs (initdb) and `pip install ".[postgres]"`'
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def postgres(needs_postgres):
    """A test that stops it starts it again."""
    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    """The settings for a fresh schema."""
    with fresh_schema(postgres.url) as schema:
        yield {"database": postgres.url, "database_schema": schema}
