"""Headless Chromium, and the chat page as its user sees it."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def start_chromium(*more_flags):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, *more_flags):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root it does not start otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return [found.text for found in self.all(selector)]

    def wait(self, condition):
        return WebDriverWait(self.browser, 60, 0.1, [StaleElementReferenceException]).until(lambda _: condition())

    def enter_key(self, key):
        self.wait(self.one("#key").is_displayed)
        self.one("#key").clear()
        self.one("#key").send_keys(key, Keys.ENTER)

    def choose(self, model):
        self.wait(self.one("#model").is_displayed)
        Select(self.one("#model")).select_by_visible_text(model)

    def send(self, text):
        self.one("#message").send_keys(text, Keys.ENTER)

    def wait_for_turns(self, count):
        self.wait(lambda: len(self.all(".turn[aria-busy=false]")) == count or self.one("#problem").text)
        assert self.one("#problem").text == ""

    def ask(self, text):
        before = len(self.all(".turn"))
        self.send(text)
        self.wait_for_turns(before + 1)
        return self.texts(".answer")[-1]

    def problem(self):
        return self.wait(lambda: self.one("#problem").text)

    def draft(self):
        return self.one("#message").get_property("value")

    def record_requests(self):
        self.browser.execute_script("""
            const original = window.fetch;
            window.fetch = (path, options) => { window.lastBody = options.body; return original(path, options); };
        """)

    def last_request(self):
        return self.browser.execute_script("return JSON.parse(window.lastBody)")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
