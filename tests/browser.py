"""Loading a page in Chromium."""

import os
import shutil
import subprocess

import pytest


def dom_of(uri, scratch):
    """The page once its scripts have run. Nothing of it may be blocked by its own policy."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs chromium on PATH")
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={scratch / 'profile'}"]
    flags += ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it.
    command = [browser, *flags, "--enable-logging=stderr", "--dump-dom", uri]
    loaded = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    assert "Content Security Policy" not in loaded.stderr, "the policy blocks a part of the page itself"
    return loaded.stdout
