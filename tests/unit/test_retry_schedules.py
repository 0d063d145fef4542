"""Rules go from the SDK's builders, or from text, through their JSON to the host's decisions."""

from datetime import timedelta

import pytest

from perdure import retry
from perdure_host.api.retry_syntax import parse_rule
from perdure_host.errors import InvalidRequest
from perdure_host.replay.retries import LONGEST_SECONDS, Failure, read_rule
from perdure_host.replay.schedules import RetryState

URL = "https://api.example.com/v1/orders?page=2"
NO_CONNECTION = Failure("POST", URL, "connect")


def list_delays(policy, most=6, seed="seed"):
    budget, now, found = RetryState([read_rule(parse_rule(policy, None, 0))], seed), 0, []
    while len(found) < most and (delay := budget.get_next_delay(NO_CONNECTION, now)) is not None:
        found.append(delay)
        now += delay
    return found


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("never()", []),
        ("immediate().max_retries(2)", [0, 0]),
        ("retry.periodic('2m').max_retries(count=1)", [120]),
        ("exponential('500ms', 3)", [0.5, 1.5, 4.5, 13.5, 40.5, 121.5]),
        ("fibonacci(1)", [1, 1, 2, 3, 5, 8]),
        ("fibonacci(1, 3).max_retries(0)", []),
        ("exponential(1).within('7s')", [1, 2, 4]),
        ("exponential(1).clamp(2, 8)", [2, 2, 4, 8, 8, 8]),
        ("exponential(1).add_delay(10).max_retries(2)", [11, 12]),
        ("periodic(1).only_when(error_in('tls'))", []),
        ("periodic(1).only_when(error_in('connect')).max_retries(1)", [1]),
        ("immediate().max_retries(2).and_then(exponential(5).within(15))", [0, 0, 5, 10]),
        ("exponential(1).max_retries(3).union(periodic(3).max_retries(5))", [1, 2, 3, 3, 3]),
        ("exponential(1).max_retries(3).intersect(periodic(3))", [3, 3, 4]),
    ],
)
def test_schedules(policy, expected):
    assert list_delays(policy) == expected


def test_jitter_is_bounded_and_follows_from_the_seed():
    policy = "periodic(10).jitter(0.2)"
    assert list_delays(policy, 200) == list_delays(policy, 200) != list_delays(policy, 200, "other")
    assert 8 <= min(list_delays(policy, 200)) < 9 and 11 < max(list_delays(policy, 200)) <= 12


@pytest.mark.parametrize("policy", ["exponential(1, 1e300)", "fibonacci(1).jitter(1)"])
def test_a_delay_never_overflows(policy):
    assert max(list_delays(policy, 3000)) == LONGEST_SECONDS


def test_the_default_is_three_retries_from_100_ms():
    budget = RetryState([], "seed")
    assert [budget.get_next_delay(NO_CONNECTION, 0) for _ in range(4)] == [0.1, 0.2, 0.4, None]


@pytest.mark.parametrize(
    ("when", "method", "cause", "applies"),
    [
        (None, "GET", "timeout", True),
        (None, "PUT", "timeout", False),
        (None, "GET", "tls", False),
        (None, "GET", 503, False),
        ("error_in('timeout')", "PUT", "timeout", True),
        ("method_in('put')", "PUT", "timeout", False),
        ("status_in(429) | method_in('GET')", "GET", 200, False),
        ("~status_in(404)", "GET", 200, False),
        ("status_between(500, 599) & ~status_in(501)", "POST", 503, True),
        ("status_between(500, 599) & ~status_in(501)", "POST", 501, False),
        ("host_in('*.Example.com') & scheme_in('https') & port_in(443) & path_in('/v1/*s')", "GET", "lost", True),
        ("host_in('example.com') | path_in('/v2/*') | port_in(80)", "GET", "lost", False),
    ],
)
def test_predicates(when, method, cause, applies):
    budget = RetryState([read_rule(parse_rule("periodic(9)", when, 0))], "seed")
    assert (budget.get_next_delay(Failure(method, URL, cause), 0) == 9) is applies


def test_each_rule_has_a_budget_of_its_own():
    rule = retry.encode_rule(retry.periodic(timedelta(seconds=9)).max_retries(4), retry.status_in(503), 0)
    budget = RetryState([read_rule(rule)], "seed")
    assert [budget.get_next_delay(Failure("GET", URL, 503), 0) for _ in range(4)] == [9] * 4
    assert budget.get_next_delay(NO_CONNECTION, 0) == 0.1


@pytest.mark.parametrize(
    ("policy", "when"),
    [
        ("", None),
        ("periodic", None),
        ("periodic(-1)", None),
        ("periodic('soon')", None),
        ("periodic(1e999)", None),
        ("exponential(1, 0.5)", None),
        ("periodic(1).max_retries(1.5)", None),
        ("periodic(1).clamp(2, 1)", None),
        ("periodic(1).jitter(2)", None),
        ("periodic(1)._then('Never')", None),
        ("print(1)", None),
        ("'a'.upper()", None),
        ("status_in(503)", None),
        ("never()", "never()"),
        ("never()", "status_in()"),
        ("never()", "status_in('503')"),
        ("never()", "error_in('denied')"),
        ("never()", "status_in(500) or status_in(503)"),
    ],
)
def test_bad_text_is_refused(policy, when):
    with pytest.raises(InvalidRequest, match="bad retry policy"):
        parse_rule(policy, when, 0)


def test_predicates_refuse_the_boolean_operators():
    with pytest.raises(TypeError, match="combine predicates"):
        retry.status_in(500) or retry.status_in(503)


def test_conflicts_of_a_resent_key_are_retried_within_a_bound():
    budget = RetryState([], "seed")
    assert budget.get_next_delay(Failure("POST", URL, 409), 0) is None
    delays = [budget.get_next_delay(Failure("POST", URL, 409, is_resent=True), 0) for _ in range(13)]
    assert delays == [0.25, 0.5, 1, 2, 4, *[8] * 7, None]
