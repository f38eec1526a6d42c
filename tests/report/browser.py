"""Opening a page in headless Chromium."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

# The policy is taken out, so that what the page would load is seen and not merely blocked.
_POLICY = re.compile(r'<meta http-equiv="Content-Security-Policy"[^>]*>')
_PROBE = """<script>addEventListener("load", () => console.log("PROBE " + JSON.stringify({
  requests: performance.getEntriesByType("resource").length,
  broken: [...document.images].filter(image => !image.naturalWidth).length,
  scripts: document.scripts.length - 1,
  overflows: document.documentElement.scrollWidth > innerWidth,
})))</script>"""


def assert_clean_in_browser(page, widths=(500, 1280)):
    """No console message, request, script, broken picture or sideways scrolling."""
    html = Path(page).read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:|#)|url\(|@import', html)
    assert _console(html, widths[0]) == []
    for width in widths:
        [line] = _console(_POLICY.sub("", html) + _PROBE, width)
        assert '{"requests":0,"broken":0,"scripts":0,"overflows":false}' in line


def _console(html, width):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        page = Path(folder, "page.html")
        page.write_text(html, encoding="utf-8")
        flags = ["--headless", "--dump-dom", "--enable-logging=stderr", "--disable-gpu"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += [f"--user-data-dir={folder}/profile", f"--window-size={width},900"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        done = subprocess.run(
            ["chromium", *flags, page.as_uri()], capture_output=True, encoding="utf-8", timeout=120
        )
    assert "</html>" in done.stdout, done.stderr
    return [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
