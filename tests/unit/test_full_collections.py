import pytest

from perdure_host.server.full_collections import is_collection_due

GIB = 1 << 30


@pytest.mark.parametrize(
    ("block_count", "elapsed_seconds", "budget_bytes", "expected"),
    [
        (1_100_000, 3600, GIB, False),
        (2_000_000, 59, 10 * GIB, False),
        (2_000_000, 60, 10 * GIB, True),
        (2_000_000, 1, GIB // 2, True),
    ],
)
def test_a_collection_needs_growth_and_either_time_or_a_share_of_the_budget(
    block_count, elapsed_seconds, budget_bytes, expected
):
    assert is_collection_due(1_000_000, block_count, elapsed_seconds, budget_bytes) is expected
