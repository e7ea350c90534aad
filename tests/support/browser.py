"""Asking a real browser about a page."""

import json
import os
import re
import subprocess
from urllib.parse import unquote


def in_browser(chromium, page, expression):
    """The value of a JavaScript expression at the end of the page, which is changed."""
    probe = (
        '<pre id="found"></pre><script>document.getElementById("found").textContent = '
        f"encodeURIComponent(JSON.stringify({expression}))</script>"
    )
    page.write_text(page.read_text("utf-8").replace("</body>", f"{probe}</body>"), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [chromium, *flags, f"--user-data-dir={page.parent / 'profile'}"]
    shown = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, timeout=120, check=True
    )
    return json.loads(unquote(re.search(rb'<pre id="found">(.*?)</pre>', shown.stdout)[1]))
