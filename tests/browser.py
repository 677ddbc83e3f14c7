"""Headless Chromium with the network off."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def offline_page(allow_local=False):
    """Yield a page, or skip the test where there is no Chromium.

    With `allow_local` it reaches a server of the test's own, and still resolves no name.
    """
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = browser.new_context(offline=not allow_local).new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()
