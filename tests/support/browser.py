"""Headless Chromium, and the chat page as its user sees it."""

import os
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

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
    "--force-prefers-reduced-motion",  # without a GPU, an animation takes a core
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


class Network(socketserver.ThreadingTCPServer):
    """What lies between the browser and the server at `server_port`. It stalls after the line with `stall_after`."""

    daemon_threads = True

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.server_port = self.server_address[1], server_port
        self.stall_after = None
        self._sockets = []

    def finish_request(self, browser, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)) as server:
            self._sockets += [browser, server]
            threading.Thread(target=self._send_requests, args=(browser, server), daemon=True).start()
            stalled = False
            while data := server.recv(1 << 16):
                if stalled:
                    continue
                if self.stall_after and self.stall_after in data:
                    data = data[: data.index(b"\n\n", data.index(self.stall_after)) + 2]
                    stalled, self.stall_after = True, None
                browser.sendall(data)

    def _send_requests(self, browser, server):
        with suppress(OSError):
            while data := browser.recv(1 << 16):
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def drop(self):
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)


@contextmanager
def network_to(server):
    with Network(server.port) as network:
        threading.Thread(target=network.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield network
        finally:
            network.shutdown()
            network.drop()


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
        return WebDriverWait(self.browser, 60, 0.03, [StaleElementReferenceException]).until(lambda _: condition())

    def enter_key(self, key):
        self.wait(self.one("#key").is_displayed)
        self.one("#key").send_keys(key, Keys.ENTER)

    def choose(self, model):
        self.wait(self.one("#model").is_displayed)
        Select(self.one("#model")).select_by_visible_text(model)

    def send(self, text):
        self.one("#message").send_keys(text, Keys.ENTER)

    def paste(self, text):
        self.one("#message").click()
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})

    def press(self, selector):
        self.wait(lambda: self.one(selector).is_displayed() and self.one(selector).is_enabled())
        self.one(selector).click()

    def double_tap(self, selector):
        box = self.one(selector).rect
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left"}
        for count in (1, 2):
            for kind in ("mousePressed", "mouseReleased"):
                self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, "clickCount": count, **place})

    def reload(self):
        self.browser.refresh()
        self.wait(self.one("#model").is_displayed)
        self.record_requests()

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

    def limit_replies(self):
        """A model with random weights would write until its context is full."""
        self.browser.execute_script("""
            const original = window.fetch;
            const limited = (body) => JSON.stringify({ ...JSON.parse(body), max_tokens: 2 });
            window.fetch = (path, options) =>
                original(path, path.endsWith("completions") ? { ...options, body: limited(options.body) } : options);
        """)

    def last_request(self):
        return self.browser.execute_script("return JSON.parse(window.lastBody)")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
