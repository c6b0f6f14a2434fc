from contextlib import ExitStack

import pytest

from clinic import program

DESKTOP = {"width": 1360, "height": 860}
OWN_ADDRESSES = ("http://127.0.0.1:", "blob:", "data:")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def new_page(browser):
    """Opens a tab in a browser of its own. The test fails if a script throws, or asks for anything from elsewhere."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    faults = []
    with ExitStack() as contexts:

        def open_tab(**options):
            context = contexts.enter_context(browser.new_context(**{"viewport": DESKTOP} | options))
            context.set_default_timeout(60_000)
            context.on("weberror", lambda error: faults.append(error.error))
            context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            context.on("request", lambda request: request.url.startswith(OWN_ADDRESSES) or faults.append(request.url))
            return context.new_page()

        yield open_tab
    assert not faults


@pytest.fixture
def page(new_page):
    return new_page()


@pytest.fixture
def phone(new_page):
    return new_page(viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
