"""Headless Chromium, and a few ways to read and drive a page."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from perdure_conformance.waiting import wait_until

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,860",
]


@contextlib.contextmanager
def start_chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    # Given the driver's path, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield Page(running)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter((e) => e.checkVisibility())"
        return self.driver.execute_script(f"{script}.map((e) => e.textContent)", selector)

    def wait(self, selector, text=""):
        """The texts of the visible elements that match, once one of them holds `text`."""
        return self.until(selector, lambda texts: any(text in each for each in texts))

    def until(self, selector, accept):
        texts = []

        def are_texts_accepted():
            texts[:] = self.texts(selector)
            return accept(texts)

        try:
            wait_until(are_texts_accepted)
        except AssertionError:
            pytest.fail(f"{selector} stayed {texts}; the console has {self.driver.get_log('browser')}")
        return texts

    def find(self, selector):
        self.wait(selector)
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def press(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)
