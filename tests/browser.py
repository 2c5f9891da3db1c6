"""Helpers that test pages in headless Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

DESKTOP_WIDTH_PX, PHONE_WIDTH_PX = 1280, 390


@contextmanager
def launch_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    arguments = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=arguments)
        yield browser
        browser.close()


@contextmanager
def open_page(browser, url, *, is_phone=False, has_fake_clock=False):
    """Yield a Playwright page. Fails afterwards on a console error, or on a request for any path but that of `url`."""
    # The browser's time zone differs from the sites', to detect plots that apply it.
    viewport = {"width": PHONE_WIDTH_PX if is_phone else DESKTOP_WIDTH_PX, "height": 800}
    page = browser.new_page(viewport=viewport, timezone_id="Pacific/Auckland", is_mobile=is_phone, has_touch=is_phone)
    page.set_default_timeout(60_000)
    errors = []

    def record_console_error(message):
        if message.type == "error" and "ERR_CONNECTION_REFUSED" not in message.text:
            errors.append(message.text)

    page.on("console", record_console_error)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: urlsplit(request.url)[:3] != urlsplit(url)[:3] and errors.append(request.url))
    if has_fake_clock:
        page.clock.install()
    page.goto(url)
    yield page
    page.close()
    assert not errors


def draw_plot(plot):
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    plot.locator(".main-svg").first.wait_for(state="attached")


def read_table(table):
    """Return the rows of an HTML table as dictionaries of text, with plain spaces."""
    titles, *rows = table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))")
    return [dict(zip(titles, (text.replace("\xa0", " ") for text in row), strict=True)) for row in rows]


def swipe(page, *paths):
    """Move one finger along each path of (x, y) points, all at once."""
    session = page.context.new_cdp_session(page)
    for index, points in enumerate(zip(*paths, strict=True)):
        touch_points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
        event_type = "touchMove" if index else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def has_horizontal_overflow(page):
    return page.evaluate("() => document.documentElement.scrollWidth > document.documentElement.clientWidth")
