"""Measures the size of a page of `fpvit explore`, and the time that Chromium takes to draw it.

python -m tests.benchmarks.explorer PAGE.html
"""

import shutil
import statistics
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright


def time_to_open(browser, file):
    """Also returns the CPU time of the page's main thread, which a busy machine changes little."""
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    page.set_default_timeout(120_000)
    time.sleep(5)  # The browser's own start is not the page's.
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    start = time.monotonic()
    page.goto(file.absolute().as_uri())
    page.locator("#pair svg").first.wait_for()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    wall, metrics = time.monotonic() - start, session.send("Performance.getMetrics")["metrics"]
    page.close()
    return wall, next(one["value"] for one in metrics if one["name"] == "TaskDuration")


if __name__ == "__main__":
    file = Path(sys.argv[1])
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-sync"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        runs = [time_to_open(browser, file) for _ in range(3)]
    wall, cpu = map(statistics.median, zip(*runs, strict=True))
    print(f"{file.stat().st_size / 1e6:.1f} MB, drawn in {wall:.2f} s; main thread {cpu:.2f} s")
