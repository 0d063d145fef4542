"""The inspector shows what is true, or says that it does not know: after reverts, in outages and for awkward values."""

import contextlib
import signal

import pytest
from selenium.webdriver import Keys

from .navigation import open_agent_page, open_tab

pytestmark = pytest.mark.xdist_group("inspector")


@contextlib.contextmanager
def block_requests(page, pattern):
    page.driver.execute_cdp_cmd("Network.enable", {})
    page.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": [pattern]})
    try:
        yield
    finally:
        page.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": []})


def test_the_state_follows_a_revert_that_leaves_the_invocation_count_equal(page, client, name):
    notes, agent = client.agent("Notes", name), f'Notes("{name}")'
    notes.write("undone")
    open_agent_page(page, agent, tab="state")
    page.wait(".state", "undone")
    page.find("#live").click()
    client.admin.revert(agent)
    notes.write("current")
    page.find("#live").click()
    assert "undone" not in page.wait(".state", "current")[0]


def test_an_outage_is_reported_in_place_of_stale_content(page, served, client, name):
    client.agent("Notes", name).write("some output")
    open_agent_page(page, f'Notes("{name}")', at=1)
    page.wait(".details h2", "created 1")
    with block_requests(page, "*/admin/*"):
        page.find('.row[data-index="2"]').click()
        page.wait(".details", "Entry 2 could not be loaded")
    page.wait(".details h2", " 2")
    with block_requests(page, "*/admin/*"):
        open_tab(page, "logs")
        page.wait("#problem", "does not answer")
        assert page.texts(".logs .note") == ["Loading…"]
    page.wait(".line", "some output")
    served[0].send_signal(signal.SIGSTOP)
    try:
        page.wait("#problem", "has not answered since")
    finally:
        served[0].send_signal(signal.SIGCONT)
    page.until("#problem", lambda found: not any(found))


def test_the_state_of_a_waiting_agent_is_that_at_its_wait(page, client, name):
    agent_id, ask = f'Timer("{name}")', client.agent("Timer", name).ask.with_key("k")
    assert client.agent("Timer", name).ring("first") is None
    assert client.admin.query_state(agent_id) == client.admin.state(agent_id)
    ask.send(None)
    open_agent_page(page, agent_id, tab="state")
    page.wait(".notice", "the state at its latest wait")
    promise = client.admin.query_state(agent_id)["promise"]
    assert promise and client.admin.state(agent_id)["promise"] == ""
    page.wait(".state", promise[:20])
    client.admin.crash(agent_id)
    assert client.admin.query_state(agent_id)["promise"] == promise
    client.admin.complete_promise(promise, '"yes"')
    assert ask(None) == "yes"
    assert client.admin.verify(agent_id) == []


def test_a_wait_is_shown_behind_thousands_of_queued_calls(page, client, name):
    timer = client.agent("Timer", name)
    timer.ask.send(None)
    open_agent_page(page, f'Timer("{name}")', tab="state")
    page.wait(".notice", "ask has not finished")
    page.wait(".waiting", "a promise")
    page.find("#live").click()
    for _ in range(2100):
        timer.ring.send("queued")
    page.find("#live").click()
    assert "a promise" in page.wait(".waiting", "2,096 more")[0]
    client.admin.delete(f'Timer("{name}")')


def test_the_url_holds_the_view_through_reload_back_and_sign_in(page, client, link, name):
    for text in ("first", "second"):
        client.agent("Notes", name).write(text)
    open_agent_page(page, f'Notes("{name}")')
    page.find('.chip[data-group="output"]').click()
    page.find("#search").send_keys(name)
    open_tab(page, "snapshots")
    page.wait(".details", "second")
    page.find(".entries").send_keys(Keys.UP)
    page.until(".details", lambda found: "first" in found[0] and "second" not in found[0])
    page.driver.back()
    page.wait('.chip[aria-pressed="true"]', "output")
    page.driver.forward()
    for sign_in in (
        lambda: page.find("#token").send_keys(link.partition("=")[2], Keys.ENTER),
        lambda: page.driver.get(link),
    ):
        page.driver.execute_script("sessionStorage.clear()")
        page.driver.refresh()
        page.wait("#sign-in")
        sign_in()
        assert "second" not in page.wait(".details", "first")[0]
        assert page.wait("#agents .id") == [f'Notes("{name}")']


def test_paging_survives_a_double_click_and_an_emptied_page(page, client, name):
    ids = [f'Timer("{name}-{number:02}")' for number in range(51)]
    for number in range(51):
        client.agent("Timer", f"{name}-{number:02}").ring("once")
    page.find("#search").send_keys(name)
    page.until("#agents .id", lambda found: found == ids[:50])
    page.driver.execute_script("arguments[0].click(); arguments[0].click()", page.find("#next"))
    page.until("#agents .id", lambda found: found == ids[50:])
    assert page.texts("#page") == ["Page 2"]
    client.admin.delete(ids[50])
    page.driver.refresh()
    page.wait("#agents", "This page is empty now")


def test_go_to_index_opens_that_entry_or_says_why_not(sized_page, client, name):
    page, agent = sized_page, f'Notes("{name}")'
    for text in ("first", "second", "third"):
        client.agent("Notes", name).write(text)
    open_agent_page(page, agent, groups="output")
    page.wait(".row", "third")
    page.find(".jump").send_keys("1", Keys.ENTER)
    page.wait(".details h2", "created 1")
    page.find(".jump").send_keys("000", Keys.ENTER)
    page.wait(".notice", "There is no entry 1000")
    compacted_index = client.admin.compact(agent)["to"]
    page.wait(".facts", f"history before index {compacted_index} was dropped")
    page.wait('.row[data-kind="compacted"]')
    assert len(page.texts('.row[data-kind="compacted"]')) == 1
    page.find(".jump").send_keys("3", Keys.ENTER)
    page.wait(".notice", "Entry 3 was dropped")
    open_tab(page, "logs")
    page.wait(".logs .note", "dropped by compaction")


def test_the_keyboard_skips_to_the_tabs_and_keeps_the_focus(page, client, name):
    client.agent("Notes", name).write("text")
    open_agent_page(page, f'Notes("{name}")', at=3)
    page.driver.refresh()
    page.wait(".when a")
    page.press(Keys.TAB)
    page.press(Keys.ENTER)
    assert page.texts(":focus") == ["timeline"]
    assert len(page.texts('#agents a[tabindex="0"]')) == 1
    page.find(".when a").send_keys(Keys.ENTER)
    page.wait(".state:focus")


def test_keys_and_long_strings_are_exact(page, client, name):
    notes = client.agent("Notes", name)
    for text in ("ab", "a\u200bb", "a\nb", "a\\nb", "\u05e9\u05dc\u05d5\u05dd"):
        notes.write(text)
    open_agent_page(page, f'Notes("{name}")', tab="state")
    assert page.wait(".branch .key")[:4] == ["ab: ", '"a\\u200bb": ', '"a\\nb": ', '"a\\\\nb": ']
    script = """
        const { parseExact, renderTree } = await import(new URL("ui/values.js", location.href));
        const tree = renderTree(parseExact(JSON.stringify({ "\u05e9\u05dc": -5, quotes: '"'.repeat(6e6) })));
        document.querySelector(".state").append(tree);
        const [key, number] = [".key", ".number"].map((name) => tree.querySelector(name).getBoundingClientRect());
        return [key.right <= number.left + 1, tree.querySelector(".more").textContent];
    """
    assert page.driver.execute_script(script) == [True, "11,998,002 more characters"]


def test_the_search_ignores_spaces_quote_style_and_case(page, client, name):
    client.agent("Notes", f"\u00c9mile {name}").write("text")
    for text in (f" {name} ", f"Notes('\u00c9mile {name}')", f"\u00e9MILE {name}"):
        page.driver.get(page.driver.current_url.partition("#")[0] + "#search=%25")
        page.wait("#agents", "No agent matches")
        page.find("#search").send_keys(Keys.BACKSPACE, text)
        page.until("#agents .id", lambda found: found == [f'Notes("\u00c9mile {name}")'])


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_badges_have_the_contrast_of_wcag_aa(page, client, name, theme):
    client.agent("Order", name).add("tea", 1)
    open_agent_page(page, f'Order("{name}")', at=1)
    page.wait(".details .kind")
    script = """
        document.documentElement.dataset.theme = arguments[0];
        const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
        function computeLuminance(colors) {
          for (context.fillStyle of colors) context.fillRect(0, 0, 1, 1);
          const pixel = [...context.getImageData(0, 0, 1, 1).data];
          const [r, g, b] = pixel.map((byte) => ((byte / 255 + 0.055) / 1.055) ** 2.4);
          return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        }
        const listBackgrounds = (e) =>
          e ? [...listBackgrounds(e.parentElement), getComputedStyle(e).backgroundColor] : [];
        return [...document.querySelectorAll(".badge, .kind, .index")].map((element) => {
          const { color } = getComputedStyle(element);
          const ratio = computeLuminance(listBackgrounds(element)) / computeLuminance([color]);
          return Math.max(ratio, 1 / ratio);
        });
    """
    assert min(page.driver.execute_script(script, theme)) >= 4.5
