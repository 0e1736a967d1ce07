"""Chromium and Firefox, without a network, on pages from a disk."""

import contextlib
import csv
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

BROWSER_NAMES = ("chromium", "firefox")
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
CLOSED_PROXY = {"type": 1, "http": "127.0.0.1", "http_port": 9, "ssl": "127.0.0.1", "ssl_port": 9}
TIMEOUT_SECONDS, LAPTOP_SIZE = 30, (1366, 900)


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


@contextlib.contextmanager
def launch_browser(name, download_directory, blocks_storage=False, waits_for_load=True):
    if name == "chromium":
        options, service = webdriver.ChromeOptions(), webdriver.ChromeService(find_program("chromedriver"))
        options.binary_location = find_program("chromium")
        for flag in (*CHROMIUM_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
            options.add_argument(flag)
        preferences = {
            "download.default_directory": str(download_directory),
            "profile.default_content_setting_values.automatic_downloads": 1,
            "profile.default_content_setting_values.cookies": 2 if blocks_storage else 1,
        }
        options.add_experimental_option("prefs", preferences)
    else:
        options, service = webdriver.FirefoxOptions(), webdriver.FirefoxService(find_program("geckodriver"))
        options.binary_location = find_program("firefox-esr", "firefox")
        options.add_argument("--headless")
        preferences = {
            "browser.download.folderList": 2,
            "browser.download.dir": str(download_directory),
            "browser.download.alwaysOpenPanel": False,
            "dom.storage.enabled": not blocks_storage,
            "network.dns.disabled": True,
            **{f"network.proxy.{key}": value for key, value in CLOSED_PROXY.items()},
        }
        for key, value in preferences.items():
            options.set_preference(key, value)
    options.page_load_strategy = "normal" if waits_for_load else "none"
    with (webdriver.Chrome if name == "chromium" else webdriver.Firefox)(options=options, service=service) as driver:
        driver.set_window_size(*LAPTOP_SIZE)
        yield Browser(driver, download_directory)


class Browser:
    def __init__(self, driver, download_directory):
        self.driver, self.download_path = driver, download_directory / "decisions.csv"

    def open_page(self, path):
        self.driver.get(f"file://{path}")

    def open_tab(self, path):
        self.driver.switch_to.new_window("tab")
        self.open_page(path)
        return self.driver.current_window_handle

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.driver.execute_script(script, selector)

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def click(self, selector):
        """As a single click, however soon after the last one."""
        element = self.find_element(selector)
        assert element.is_displayed() and element.is_enabled()
        self.driver.execute_script("arguments[0].focus(); arguments[0].click()", element)

    def press_keys(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def wait_until(self, predicate):
        WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.02).until(lambda _: predicate())

    def download_rows(self):
        self.download_path.unlink(missing_ok=True)
        self.click("#download")
        self.wait_until(lambda: self.download_path.exists() and self.download_path.stat().st_size)
        with open(self.download_path, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def download_answers(self):
        return {row["image"]: row["answer"] for row in self.download_rows()}
