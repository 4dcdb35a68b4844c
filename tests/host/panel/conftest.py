import pytest

from support.browser import FLAGS, Frontend, find_chromium


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not find_chromium():  # .ci/run installs it, so this never hides them there
        pytest.skip("no Chromium on PATH; install it, or set CHROMIUM_PATH")
    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)


@pytest.fixture(scope="module")
def open_frontend(servers, host, buildable, browser):
    """One page for all the tests, since the frontend takes seconds to start."""
    return Frontend(browser, servers(host, "sim"))


@pytest.fixture
def frontend(sim, open_frontend):
    open_frontend.set("Comfy.VueNodes.Enabled", False)
    open_frontend.show_panel()
    open_frontend.page.evaluate("document.activeElement.blur()")  # an earlier test's field
    open_frontend.page.mouse.move(900, 500)  # under the pointer, the panel keeps its old cards
    yield open_frontend
    assert open_frontend.errors == []
