"""One `perdure serve` process and one Chromium for all tests of the inspector."""

import subprocess
import sys
import uuid

import pytest

from perdure_host import Client
from support.browser import start_chromium

from .navigation import APP


@pytest.fixture(scope="package")
def browser():
    with start_chromium() as page:
        yield page


@pytest.fixture(scope="package")
def served(browser, tmp_path_factory):
    """The server's process, and the link that it prints on a terminal."""
    directory = tmp_path_factory.mktemp("inspector")
    command = [sys.executable, "-m", "perdure_host", "serve", APP, "--port=0", "--allow-net=127.0.0.1"]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            links = (line.split()[1] for line in server.stdout if line.startswith("Inspector:"))
            url = next(links, None) or pytest.fail((directory / "log").read_text())
            yield server, f"{url}#token={(directory / '.perdure/token').read_text().strip()}"
        finally:
            server.kill()


@pytest.fixture(scope="package")
def link(served):
    return served[1]


@pytest.fixture(scope="package")
def client(link):
    url, _, token = link.partition("/ui#token=")
    with Client(url, token) as client:
        yield client


@pytest.fixture
def page(browser, link):
    browser.driver.get(link)
    browser.wait("#search")
    yield browser
    logged = browser.driver.get_log("browser")
    browser.driver.get("about:blank")
    # A refused request is logged as the network's. A script's error or a breach of the policy is not.
    assert [entry for entry in logged if entry["source"] != "network"] == []


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(params=[1280, 390], ids=["desktop", "phone"])
def sized_page(request, page):
    """The page at desktop width, and then at phone width. It must not need horizontal scrolling."""
    metrics = {"width": request.param, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield page
    content_width = page.driver.execute_script("return document.documentElement.scrollWidth")
    page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert content_width <= request.param
