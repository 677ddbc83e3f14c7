"""Headless Chromium with the network off."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def offline_page():
    """Yield a page, or skip the test where there is no Chromium."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context(offline=True).new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()
