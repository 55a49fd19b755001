"""Sum up, for each method, the comparisons in the manual's tables of results."""

import re
from collections import defaultdict

from blocks import CHECKOUT

PAGES = {"On SmolLM2": "results.md", "In the lab": "lab-results.md"}
_TABLE = re.compile(r"<!-- (?:results|claims: \w+) -->\n(.*?)<!-- end -->", re.DOTALL)
_INTERVAL = re.compile(r"\[([-+][\d.]+), ([-+][\d.]+)\]\** over")


def measured() -> dict[str, str]:
    found = defaultdict(list)
    for where, page in PAGES.items():
        signs = defaultdict(list)
        text = (CHECKOUT / "docs/explanation" / page).read_text(encoding="utf-8")
        for table in _TABLE.findall(text):
            heads, *rows = [line.strip("| ").split(" | ") for line in _lines(table)] or [[]]
            for row in rows:
                # The column `Control` compares the control with the baseline, and not the method.
                own = [c for h, c in zip(heads, row, strict=False) if h != "Control"]
                for low, high in _INTERVAL.findall(" ".join(own)):
                    signs[row[0].strip("`")].append((float(low) > 0) - (float(high) < 0))
        for name, own_signs in signs.items():
            behind = f", and behind in {n}" if (n := own_signs.count(-1)) else ""
            count = f"{len(own_signs)} comparison{'s' * (len(own_signs) > 1)}"
            found[name].append(f"{where}, ahead in {own_signs.count(1)} of {count}{behind}.")
    return {name: " ".join(sentences) for name, sentences in sorted(found.items())}


def _lines(table: str) -> list[str]:
    return [line for line in table.splitlines() if line.startswith("| ")]
