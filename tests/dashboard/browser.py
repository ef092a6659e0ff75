"""Headless Chromium, driven as a person would: by the words on the page."""

import os

from selenium import webdriver
from selenium.common import StaleElementReferenceException, TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.programs import require

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--window-size=1280,900",
    "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = require("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver")))
        self.run = self.driver.execute_script

    def until(self, condition):
        try:
            return WebDriverWait(self.driver, 20, 0.04, [StaleElementReferenceException]).until(
                lambda _: condition()
            )
        except TimeoutException:
            raise AssertionError(f"gave up on a page that says:\n{self.text()}\n{self.errors()}") from None

    def text(self, selector="body"):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def sees(self, words, selector="body"):
        """However the lines are broken."""
        self.until(lambda: " ".join(words.split()) in " ".join(self.text(selector).split()))

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        return self.until(lambda: self.all(selector))[-1]

    def click(self, words):
        """The last link or button with these words, which is the dialog's if one is open."""
        path = f'(//*[self::a or self::button or self::summary][normalize-space()="{words}"])[last()]'
        self.until(lambda: [one.click() for one in self.driver.find_elements(By.XPATH, path)])

    def double_click(self, words):
        [target] = self.until(lambda: self.driver.find_elements(By.XPATH, f'//button[.="{words}"]'))
        ActionChains(self.driver, duration=0).double_click(target).perform()

    def rows(self, selector="main"):
        """The text of each row of the tables there, with single spaces."""
        script = "return [...document.querySelectorAll(arguments[0])].map((row) => row.innerText)"
        return [" ".join(text.split()) for text in self.run(script, f"{selector} tbody tr")]

    def saves_into(self, folder):
        self.driver.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)}
        )

    def fill(self, **values):
        for name, value in values.items():
            self.find(f"[name={name}]").send_keys(value)

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def tab_to(self, words):
        self.sees(words)
        self.until(lambda: self.driver.switch_to.active_element.text == words or self.press(Keys.TAB))

    def go(self, route):
        """Returns once the page before it is gone."""
        script = "history.pushState(null, '', arguments[0]); dispatchEvent(new Event('hashchange'))"
        self.run(script, f"#/{route}")

    def log_in(self, url, token):
        self.driver.get(url)
        self.fill(token=f"{token}\n")
        self.sees("Log out")

    def errors(self):
        """Exceptions and breaches of the page's policy since the last call. Refused requests are neither."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]
