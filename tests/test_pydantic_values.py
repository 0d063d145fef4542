"""pydantic models through a real guest: as arguments, results, fields and promises, and in recorded calls."""

import importlib.util
import json
import sys
from decimal import Decimal

import jsonschema
import pytest

from perdure import remote
from perdure_conformance.server import Reply
from perdure_conformance.server_process import ServerProcess
from perdure_host import Client, InvalidRequest
from support import ROOT

pytestmark = [pytest.mark.xdist_group("pydantic"), pytest.mark.perdure(allow_net=["127.0.0.1"])]
APP = ROOT / "fixtures/models/shop.py"
SHOP_ID = 'Shop({"name":"eu","zone":1})'
ORDER = {"lines": [{"sku": "a"}], "created": "2030-01-31T09:30:00+01:00", "callback": "https://a.example", "note": [1]}
# It lacks required fields, and has unknown ones and a value outside its Literal.
COMPLETION = {
    "id": "c",
    "choices": [{"message": {"content": "Hi", "vendor": {"a": 1}}, "finish_reason": "new"}],
    "x": 1,
}


@pytest.fixture
def app(monkeypatch):
    spec = importlib.util.spec_from_file_location("shop", APP)
    monkeypatch.setitem(sys.modules, "shop", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def shop(perdure_host):
    perdure_host.deploy(APP)
    return perdure_host.agent("Shop", {"name": "eu"})


def test_models_survive_operations_activities_and_a_snapshot_exactly(perdure_host, shop, server):
    headers = {"Content-Type": "application/json", "x-request-id": "req_1"}
    server.routes["/chat/completions"] = lambda _: Reply(json.dumps(COMPLETION).encode(), headers=headers)
    placed = shop.place(ORDER)
    assert placed["lines"] == [{"sku": "a", "count": 1}, {"sku": "card", "count": 1}] and "orderId" in placed
    assert shop.ask(server.url)["choices"][0]["message"]["vendor"] == {"a": 1}
    live = shop.describe()
    for expected in ("GiftLine", "packed label:fragile", "TzInfo(3600)", "HttpUrl", "req_1", "vendor", "note"):
        assert expected in live
    assert "label:label" not in live

    perdure_host.settle()
    assert perdure_host.admin.get(SHOP_ID)["snapshots"]["skipped"] is None
    perdure_host.crash()
    assert shop.echo({"text": "a"}) == {"text": "label:a"}
    assert perdure_host.admin.get(SHOP_ID)["recovery"]["replayed"] == 0
    assert shop.describe() == live
    assert perdure_host.admin.verify(SHOP_ID) == [] and len(server.requests) == 2

    shop.spoil()
    perdure_host.settle()
    assert "orders[0]._history: object has no JSON form" in perdure_host.admin.get(SHOP_ID)["snapshots"]["skipped"]


def test_invalid_input_is_rejected_before_it_is_queued(perdure_host, shop):
    with pytest.raises(InvalidRequest, match=r"order\.lines\[0\]\.count: Input should be greater than 0"):
        shop.place({"lines": [{"sku": "a", "count": 0}]})
    promise = shop.request_approval()
    with pytest.raises(InvalidRequest, match="text: Field required"):
        perdure_host.complete(promise, {})
    perdure_host.complete(promise, {"text": "yes"})
    perdure_host.crash()
    assert shop.get_approval() == "label:yes"


def test_a_validator_runs_once_between_agents_and_a_secret_stays_out_of_the_oplog(perdure_host, shop):
    assert shop.relay("a") == ["label:a", "label:a"]
    assert shop.log_in() == 7
    assert "hunter2" not in str(perdure_host.admin.oplog(SHOP_ID))


def test_a_client_sends_and_receives_models_and_the_server_describes_them(perdure, app):
    # With --watch it uses the interpreter that the other tests have built.
    served = ServerProcess(perdure, APP, "--watch")
    order = app.Order(lines=[app.Line(sku="a")], total=Decimal("9.90"), note="kept")
    reference = remote(app.Shop)(app.Region(name="eu"))
    with Client(served.url, token=served.token) as client:
        placed = client.call(reference.place, order)
        assert placed == order.model_copy(update={"lines": [*order.lines, app.Line(sku="card")]})
        assert client.agent("Shop", app.Region(name="eu")).place(order)["orderId"] == str(order.order_id)
        assert [label.text for label in client.stream(reference.list_labels)] == ["label:fragile"] * 2
        with pytest.raises((TypeError, InvalidRequest), match="would not arrive as it is"):
            client.call(reference.echo, app.Label(text="a"))

    document = served.get("/openapi.json").json
    operation = next(item["post"] for path, item in document["paths"].items() if path.endswith("/place"))
    request, response = (
        jsonschema.Draft202012Validator(
            part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )
        for part in (operation["requestBody"], operation["responses"]["200"])
    )
    assert request.is_valid({"order": ORDER | {"total": 1.5}})
    assert not request.is_valid({"order": {"lines": [{"sku": "a", "count": 0}]}})
    assert response.is_valid(body := placed.model_dump(mode="json", by_alias=True))
    assert not response.is_valid(body | {"total": 1.5})
