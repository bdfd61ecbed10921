"""Draw the README's picture, with the `real` extra and Chromium: python docs/picture.py"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import rankplan

DOCS = Path(__file__).resolve().parent
WIDTH = 1280

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        rankplan.plan(DOCS.parent / "examples/train.yaml").write(folder)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 1200})
        page.goto(Path(folder, "report.html").as_uri())
        page.hover('[data-rank="20"]')
        box = page.locator(".map").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 4}
        page.screenshot(path=DOCS / "report.png", clip=clip)
