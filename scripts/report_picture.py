"""Make docs/report.png: a screenshot of the demo's report, cut to one picture.

Run from the checkout, with Chromium on the PATH: python -m scripts.report_picture
"""

import io
import tempfile
from pathlib import Path

from PIL import Image

from fastseg.cli import main as fastseg
from tests.report.browser import chromium

TARGET = Path(__file__).parents[1] / "docs" / "report.png"
# Keeps the verdict, the scores, the counts of failures, and the picture of one poor overlap.
CROP_SCRIPT = """
const kept = [...document.querySelectorAll("#worst article")].findLast(
  (article) => article.querySelectorAll("figure").length === 1);
const removedSelector =
  "article, details, .note, .lead, figcaption, #regressions, #worst ~ section";
for (const part of document.querySelectorAll(removedSelector)) if (part !== kept) part.remove();
document.querySelector("main").style.paddingBottom = "1rem";
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        fastseg.main(["demo", "--out", directory], standalone_mode=False)
        page = browser.new_page(viewport={"width": 1160, "height": 600})
        page.goto(Path(directory, "report.html").as_uri())
        page.evaluate(f"() => {{{CROP_SCRIPT}}}")
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    picture.convert("RGB").save(TARGET, optimize=True)


if __name__ == "__main__":
    main()
