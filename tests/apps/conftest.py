from contextlib import ExitStack

import pytest
import requests

from clinic import TOKEN, WITH_TOKEN, program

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
            options = {"viewport": DESKTOP, "extra_http_headers": WITH_TOKEN} | options
            context = contexts.enter_context(browser.new_context(**options))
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


@pytest.fixture(scope="module", autouse=True)
def known_token():
    """Every server gets one token, which `requests` sends unless it is given `{"Authorization": None}`."""
    usual = requests.sessions.default_headers
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("DEMUR_TOKEN", TOKEN)
        patch.setattr(requests.sessions, "default_headers", lambda: type(usual())({**usual(), **WITH_TOKEN}))
        yield
