"""The app that the inspector's tests serve, and functions that navigate the page."""

from pathlib import Path
from urllib.parse import urlencode

APP = Path(__file__).parents[2] / "fixtures/daily_tools.py"


def open_agent_page(page, agent, **view_parameters):
    page.driver.execute_script("location.hash = arguments[0]", urlencode({"agent": agent, **view_parameters}))


def open_tab(page, name):
    page.find(f'.tabs [data-key="{name}"]').click()


def click(page, key):
    page.find(f'main [data-key="{key}"]').click()


def submit_dialog(page, label):
    page.until("dialog .primary:enabled", lambda found: found == [label])
    page.find("dialog .primary").click()


def close_dialog(page):
    page.find("dialog .dismiss").click()
    page.until("dialog", lambda found: not found)
