"""Write the figures and plots of docs/accuracy.md, and data/errors.toml: python fit/accuracy.py

Name a section to write it alone. A section is a module whose
`report(shared)` gives a `Report`. Its blocks replace the text between `<!-- name -->` and
`<!-- /name -->` in the page.
"""

import argparse
import re
import tomllib
from pathlib import Path

import accuracy_serving
import accuracy_training
import accuracy_training_experts
import fitting

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/accuracy.md"
ERRORS = ROOT / "src/rankplan/data/errors.toml"
SECTIONS = {
    "training": accuracy_training,
    "training_experts": accuracy_training_experts,
    "serving": accuracy_serving,
}
ERRORS_HEADER = """\
# Written by fit/accuracy.py; docs/accuracy.md has the method. Each pair bounds the measured figure
# over the predicted one, for four in five published runs; `difference` for half of the pairs.
"""


def filled(page, blocks):
    for name, text in blocks.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    return page


def errors_toml(reports):
    """A section without a report keeps its ranges."""
    sections = tomllib.loads(ERRORS.read_text("utf-8"))
    sections |= {section: report.ranges for section, report in reports.items()}
    lines = [ERRORS_HEADER.rstrip()]
    for section, ranges in sections.items():
        lines += ["", f"[{section}]"]
        lines += [f"{key} = [{low:.3f}, {high:.3f}]" for key, (low, high) in ranges.items()]
    return "\n".join(lines) + "\n"


def files(reports):
    """The text of every file that these reports decide."""
    page, others = PAGE.read_text("utf-8"), {}
    for report in reports.values():
        page = filled(page, report.blocks)
        others |= {ROOT / name: text for name, text in report.files.items()}
    return {PAGE: page, ERRORS: errors_toml(reports), **others}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=SECTIONS)
    only = parser.parse_args().section
    found = {name: SECTIONS[name].report(fitting.SHARED) for name in ([only] if only else SECTIONS)}
    for path, content in files(found).items():
        path.write_text(content, "utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")
