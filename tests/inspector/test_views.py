"""The inspector, served by `perdure serve` and used in Chromium."""

import pytest
from selenium.webdriver import Keys

from perdure_host import InvalidRequest, InvocationError

from .navigation import APP, open_agent_page, open_tab

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&amp;"
HOSTILE = f"{MARKUP}\x1b[31m\u202e#&tab=logs"
SHOWN = f"{MARKUP}\\u001b[31m\\u202e#&tab=logs"
CHOSEN = '.row[aria-selected="true"] .index'

pytestmark = pytest.mark.xdist_group("inspector")


def test_only_the_token_signs_in_and_it_leaves_the_address(page, link):
    token = link.partition("=")[2]
    assert token not in page.driver.current_url
    page.driver.get(link + "wrong")
    page.wait("#problem", "refused the token")
    assert page.texts("#workspace") == []
    page.find("#token").send_keys(token, Keys.ENTER)
    page.wait("#statuses", "all")
    sources = page.driver.execute_script("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert sources and all(source.startswith(link.partition("/ui")[0]) for source in sources)


def test_agents_are_paged_searched_and_filtered(page, client, name):
    ids = [f'Timer("{name}-{number:02}")' for number in range(60)]
    for number in range(60):
        client.agent("Timer", f"{name}-{number:02}").ring("once")
    client.admin.interrupt(ids[55])
    page.press("/")
    page.press(name.upper())
    page.until("#agents .id", lambda found: found == ids[:50])
    page.find("#next").click()
    page.until("#agents .id", lambda found: found == ids[50:])
    assert not page.find("#next").is_enabled()
    page.find('#statuses [data-status="interrupted"]').click()
    page.until("#agents .id", lambda found: found == [ids[55]])
    page.find("#search").send_keys(Keys.DOWN)
    page.press(Keys.ENTER)
    page.wait(".waiting", "until it is resumed")
    page.find("#search").send_keys("%")
    page.wait("#agents", "No agent matches")


def test_the_timeline_colours_calls_by_effect_and_state_follows_the_index(page, client, name):
    order, agent = client.agent("Order", name), f'Order("{name}")'
    for sku in ("tea", "jam", "oil"):
        order.add(sku, 2)
    order.check_out.send()
    open_agent_page(page, agent)
    page.wait(".waiting", "check_out")
    page.wait(".waiting", "promise")
    page.wait(".waiting", "Wakes by")
    calls = {"read-local": "now", "read-remote": "quote", "write-local": "print_label", "write-remote": "charge"}
    colours = set()
    for effect, function in calls.items():
        page.find(f'.chip[data-group="{effect}"]').click()
        page.wait(f'.row[data-group="{effect}"]', function)
        assert page.texts(f'.row:not([data-group="{effect}"])') == []
        script = "return getComputedStyle(document.querySelector('.row')).borderLeftColor"
        colours.add(page.driver.execute_script(script))
        page.find(f'.chip[data-group="{effect}"]').click()
    assert len(colours) == 4

    second = [entry["index"] for entry in client.admin.oplog(agent) if entry["kind"] == "finished"][2]
    page.find(".jump").send_keys(str(second), Keys.ENTER)
    page.wait(".details h2", f"finished {second}")
    page.find(".when a").click()
    assert "oil" not in page.wait(".state", "jam")[0]
    page.find(".tools button").click()
    page.wait(".state", "oil")
    open_tab(page, "snapshots")
    page.wait(".details", 'sku: "oil"')


def test_the_page_follows_a_request_an_update_and_a_revert(page, client, server, name):
    notes, agent = client.agent("Notes", name), f'Notes("{name}")'
    gate = server.hold("/slow")
    notes.post.send(f"{server.url}/slow")
    open_agent_page(page, agent)
    page.wait(".waiting", f"POST {server.url}")
    gate.set()
    page.until(".waiting", lambda found: not found)
    notes.write("later")
    page.wait(".row", "later")
    client.admin.revert(agent)
    page.wait(".row.reverted", "later")
    open_tab(page, "updates")
    page.wait("article .note", "no update")
    revision = client.deploy(APP, env={"EDITION": name})
    client.admin.update(agent)
    assert page.wait("td", "succeeded")[1:4] == [str(revision), "auto", "succeeded"]
    client.admin.delete(agent)
    page.wait("article > header", "there is no agent")
    notes.write("anew")
    open_tab(page, "timeline")
    assert not any("later" in row for row in page.wait(".row", "anew"))


def test_markup_and_escapes_show_as_text(page, client):
    notes = client.agent("Notes", HOSTILE)
    notes.write(HOSTILE)
    with pytest.raises(InvocationError):
        notes.refuse(HOSTILE)

    def check(selector, text=SHOWN):
        page.wait(selector, text)
        assert page.driver.execute_script("return document.querySelectorAll('#workspace :is(img, script)').length") == 0
        assert not {"\x1b", "\u202e"} & set(page.texts("body")[0] + page.driver.title)

    page.find("#search").send_keys("<img")
    page.until("#agents .id", lambda found: len(found) == 1 and MARKUP in found[0])
    page.find("#agents a").click()
    check("article h1", MARKUP)
    check('.row[data-group="output"]')
    check('.row[data-group="error"]')
    page.find('.row[data-group="error"]').click()
    check(".details pre")
    for name, selector in [("state", ".key"), ("state", ".string"), ("snapshots", ".details .string"), ("logs", "pre")]:
        open_tab(page, name)
        check(selector)
    open_agent_page(page, HOSTILE)
    check("article h1")


def test_numbers_show_exactly(page, client, name):
    client.agent("Notes", name).count()
    # The JSON form of a Decimal.
    client.agent("Notes", name).write("1.10")
    numbers = ["9007199254740993", "18446744073709551616", "-0.0", "1.0"]
    open_agent_page(page, f'Notes("{name}")')
    page.wait('.row[data-kind="finished"]', ",".join(numbers))
    page.wait('.row[data-kind="finished"]', '"1.10"')
    for view, selector in [("state", ".state"), ("snapshots", ".details")]:
        open_tab(page, view)
        page.wait(selector, "NaN")
        assert page.texts(f"{selector} .branch .number")[:4] == numbers
        assert page.texts(f"{selector} .key")[-2:] == ["7: ", "1: "]


def test_a_long_oplog_is_crossed_by_keyboard_with_few_rows(page, client, name):
    agent = f'Notes("{name}")'
    client.agent("Notes", name).chatter(700)
    client.agent("Notes", name).tick(100_000)
    open_agent_page(page, agent)
    page.wait('.row[data-kind="finished"]', "tick")
    page.wait('.row[data-kind="snapshot"]')
    last = client.admin.get(agent)["entries"]
    assert last > 100_000
    for key, index in [(Keys.HOME, 1), (Keys.DOWN, 2), (Keys.END, last), (Keys.UP, last - 1)]:
        page.find(".entries").send_keys(key)
        page.until(CHOSEN, lambda found, index=index: found == [str(index)])
    page.find(".overview").click()
    assert abs(int(page.wait(CHOSEN)[0]) - last / 2) < last / 100
    page.wait(".details", "wall-clock.now")
    assert len(page.texts(".row")) < 50

    open_tab(page, "logs")
    assert "line 0" not in page.wait(".line pre", "line 699")
    page.find(".logs > .more").click()
    assert page.wait(".line pre", "line 0") == [f"line {number}" for number in range(700)]


def test_summaries_are_short_and_only_of_entries_that_exist(client, name):
    agent = f'Notes("{name}")'
    client.agent("Notes", name).write("x" * 100_000)
    last = client.admin.get(agent)["entries"]
    assert all(len(client.admin.summaries(agent, [index + 1])[0]["text"]) < 300 for index in range(last))
    for indexes in ([0], [last + 10], [1] * 1000):
        with pytest.raises(InvalidRequest, match="indexes"):
            client.admin.summaries(agent, indexes)
    assert client.admin.outline(agent, 2**70)["marks"] == ""


def test_the_theme_is_kept(page):
    def get_background_color():
        return page.find("body").value_of_css_property("background-color")

    before = get_background_color()
    page.find("#theme").send_keys(Keys.ENTER)
    after = get_background_color()
    page.driver.refresh()
    page.wait("#search")
    assert get_background_color() == after != before
