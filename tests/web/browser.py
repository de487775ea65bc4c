"""The machine's own Chromium, headless, with no way out of loopback."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.system.harness import host

PATIENCE_MS = 90_000
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    program = shutil.which("chromium") or _install()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def visiting(browser, url, **options):
    """A page whose `complaints` holds its console's errors, and its requests to anywhere else. None may be left."""
    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        complaints = page.complaints = []
        page.on("console", lambda line: line.type in ("error", "warning") and complaints.append(line.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or complaints.append(request.url))
        page.goto(url)
        yield page
        assert not complaints


def _install():
    if host.obstacle():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "no chromium on PATH, and no way to install it"
        )
    host.install("chromium")
    return shutil.which("chromium")
