"""The inspector's actions, its Failures page and its Pending tab, at desktop and phone width."""

import urllib.error
import urllib.request

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from perdure_host import InvalidRequest, InvocationError

from .navigation import APP, click, close_dialog, open_agent_page, open_tab, submit_dialog

pytestmark = pytest.mark.xdist_group("inspector")


def choose_option(page, name, value):
    Select(page.find(f'select[name="{name}"]')).select_by_value(value)


def test_a_method_is_called_from_a_form_with_exact_values(sized_page, client, name):
    page, agent = sized_page, f'Report("{name}")'
    client.agent("Report", name).archive()
    open_agent_page(page, agent)
    click(page, "call")
    choose_option(page, "method-name", "echo")
    page.wait("dialog", "Returns its arguments.")
    page.wait("dialog small", '"sku": string')
    page.find('[name="number"]').send_keys("9007199254740993")
    page.find('[name="line"]').send_keys('{"sku": "<img src=x>", "count": 1, "price": "1.10"')
    submit_dialog(page, "Call")
    page.wait("dialog .error", "line must be JSON")
    page.find('[name="line"]').send_keys("}")
    choose_option(page, "is_draft", "true")
    submit_dialog(page, "Call")
    assert page.wait(".result .number")[0] == "9007199254740993"
    assert page.texts(".result .string, .result .constant") == ['"<img src=x>"', '"1.10"', "true"]

    choose_option(page, "method-name", "forward")
    page.find('dialog [name="name"]').send_keys(name)
    page.find('dialog [name="text"]').send_keys("out of paper")
    submit_dialog(page, "Call")
    page.wait("dialog .error", "out of paper")
    close_dialog(page)
    page.wait('.row[data-group="error"][data-kind="end"]', "ValueError: out of paper")
    page.find('.row[data-group="error"][data-kind="end"]').click()
    assert "\\n" not in page.wait(".details pre", "Traceback")[0]
    page.find('.row[data-group="error"][data-kind="finished"]').click()
    assert 'text: "out of paper"' in page.wait(".details", 'method"forward"')[0]


def test_a_promise_is_completed_and_calls_are_cancelled(sized_page, client, name):
    page, timer, agent = sized_page, client.agent("Timer", name), f'Timer("{name}")'
    timer.ask.send(None)
    timer.nap.send(3600)
    timer.ring.send("never")
    open_agent_page(page, agent, tab="pending")
    page.wait("td", "promises.join")
    _, nap_index, ring_index = (call["index"] for call in client.admin.get(agent)["calls"])
    click(page, f"cancel-{ring_index}")
    page.wait("dialog", "never runs")
    submit_dialog(page, "Cancel the call")
    page.until("td", lambda found: "ring" not in found)
    page.find('[data-key^="complete-"]').click()
    page.find('[name="value"]').send_keys('"approved"')
    submit_dialog(page, "Complete")
    page.wait(".waiting", "In nap")
    page.until("td", lambda found: "ask" not in found)
    click(page, f"cancel-{nap_index}")
    page.wait("dialog", "is not undone")
    submit_dialog(page, "Cancel the call")
    page.wait("article .note", "no unfinished call")
    outcomes = [entry for entry in client.admin.oplog(agent) if entry["kind"] in ("finished", "dropped")][1:]
    assert [entry.get("result") or entry["error"]["code"] for entry in outcomes] == [
        "cancelled",
        "approved",
        "cancelled",
    ]


def test_interrupt_and_resume_need_confirmation(sized_page, client, name):
    page, agent = sized_page, f'Timer("{name}")'
    client.agent("Timer", name).ring("once")
    open_agent_page(page, agent)
    click(page, "run")
    page.wait("dialog", "Nothing is undone")
    page.press(Keys.ENTER)
    page.until("dialog", lambda found: not found)
    assert client.admin.get(agent)["status"] == "idle"
    for label, status in [("Interrupt", "interrupted"), ("Resume", "idle")]:
        click(page, "run")
        submit_dialog(page, label)
        page.wait(".title .badge", status)
        assert client.admin.get(agent)["status"] == status


def test_a_revert_shows_what_it_undoes_and_asks_again_if_that_changes(sized_page, client, name):
    page, order, agent = sized_page, client.agent("Order", name), f'Order("{name}")'
    order.add("tea", 1)
    order.add("jam", 1)
    boundary = client.admin.get(agent)["entries"]
    order.add("oil", 1)
    open_agent_page(page, agent, at=boundary)
    click(page, "revert-here")
    assert "oil" in page.wait("dialog section", "Invocations to undo: 1")[0]
    order.check_out.send()
    page.wait(".waiting", "a promise")
    submit_dialog(page, "Revert")
    page.wait("dialog .error", "Nothing was reverted")
    assert "charge" in page.wait("dialog section", "Remote writes whose effects remain: 1")[1]
    submit_dialog(page, "Revert")
    page.wait(".result", f"Reverted to index {boundary}")
    close_dialog(page)
    click(page, "revert")
    page.wait("dialog li", "jam")
    submit_dialog(page, "Revert")
    page.wait(".result", "Reverted")
    assert [line["sku"] for line in client.admin.state(agent)["lines"]] == ["tea"]
    with pytest.raises(InvalidRequest, match="not both"):
        client.admin.preview_revert(agent, 1, 1)


def test_an_update_follows_a_successful_dry_run(sized_page, client, name):
    page, agent = sized_page, f'Notes("{name}")'
    client.agent("Notes", name).write("first")
    revision = client.deploy(APP, env={"EDITION": name})
    open_agent_page(page, agent, tab="updates")
    click(page, "update")
    page.find('[name="revision"]').send_keys(Keys.END, "99")
    submit_dialog(page, "Dry run")
    page.wait("dialog .error", f"{revision}99")
    page.find('[name="revision"]').send_keys(Keys.END, Keys.BACKSPACE, Keys.BACKSPACE)
    for mode in ("manual", "auto"):
        choose_option(page, "mode", mode)
        submit_dialog(page, "Dry run")
        page.wait(".result", "Nothing has changed yet")
    assert client.admin.get(agent)["updates"] == []
    submit_dialog(page, "Update")
    page.wait(".result", f"Update to revision {revision}: succeeded")
    assert client.admin.get(agent)["revision"] == revision
    close_dialog(page)
    client.admin.update(agent, 999)
    page.wait("td pre", "999")
    reason = page.find("td pre").rect
    assert reason["width"] > 200 and reason["x"] + reason["width"] <= page.driver.execute_script("return innerWidth")


def test_failures_are_listed_filtered_and_paged(sized_page, client, name):
    page, notes = sized_page, client.agent("Notes", name)
    with pytest.raises(InvocationError):
        client.agent("Order", name).add("tea", 0)
    for number in range(50):
        with pytest.raises(InvocationError):
            notes.refuse(f"<b>{name} {number}")
    notes.write("last")
    page.find("#failures").click()
    assert page.wait("summary", name) == [f"ValueError: <b>{name} {number}" for number in reversed(range(50))]
    page.find("summary").click()
    page.wait("td pre", "Traceback")
    click(page, "Older")
    page.until("td code", lambda found: found[:1] == [f'Order("{name}")'])
    choose_option(page, "outcome", "all")
    page.until("tbody tr", lambda found: found and "writesucceeded" in found[0])
    choose_option(page, "outcome", "failed")
    page.find('[name="type"]').send_keys("Order", Keys.ENTER)
    page.driver.refresh()
    assert all(agent.startswith("Order(") for agent in page.wait("td code", name))
    page.find("td a").click()
    page.wait(".details pre", "the count must be at least 1")


def test_activities_streams_and_schedules_are_shown(sized_page, client, name):
    page = sized_page
    assert list(client.agent("Report", name).render(2)) == ["page 0", "page 1"]
    open_agent_page(page, f'Report("{name}")')
    page.wait('.row[data-kind="yielded"]', 'render "page 1"')
    page.wait('.row[data-kind="start"]', 'activity render_page {"number":1}')
    page.driver.find_elements("css selector", '.row[data-kind="finished"]')[-1].click()
    page.wait(".details", 'items0: "page 0"1: "page 1"')
    open_tab(page, "pending")
    page.wait("tr", "archive0 2 1 1 *Europe/Paris")
    [timer] = client.admin.get(f'Report("{name}")')["scheduled"]
    click(page, f"cancel-{timer['index']}")
    submit_dialog(page, "Cancel the call")
    page.until(f'[data-key="cancel-{timer["index"]}"]', lambda found: not found)
    page.wait("tr", "archive0 2 1 1 *Europe/Paris")


@pytest.mark.parametrize(("has_token", "origin", "status"), [(False, None, 401), (True, "http://other.example", 403)])
def test_an_action_needs_the_token_and_the_same_origin(client, link, name, has_token, origin, status):
    url, _, token = link.partition("/ui#token=")
    client.agent("Timer", name).ring("once")
    headers = ({"Authorization": f"Bearer {token}"} if has_token else {}) | ({"Origin": origin} if origin else {})
    for operation in ("interrupt", "revert", "update", "methods", "preview_revert"):
        body = f"""{{"agent": "Timer('{name}')"}}""".encode()
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(urllib.request.Request(f"{url}/admin/{operation}", body, headers))
        with refusal.value as response:
            assert response.status == status
    assert client.admin.get(f'Timer("{name}")')["status"] == "idle"
