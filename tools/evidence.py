"""Sum up, for each method, the comparisons in the manual's tables of results."""

import re
from collections import defaultdict

from blocks import CHECKOUT

from reflectory.workspace.config.params import read_params

PAGES = {"On SmolLM2": "results.md", "In the lab": "lab-results.md"}
_TABLE = re.compile(r"<!-- (?:results|claims: (\w+)) -->\n(.*?)<!-- end -->", re.DOTALL)
_LEAD = re.compile(r"\[([-+][\d.]+), ([-+][\d.]+)\]\** over `(\w+)`")


def measured() -> dict[str, str]:
    found = defaultdict(list)
    for where, page in PAGES.items():
        for name, signs in _comparisons(page).items():
            # To beat the start says little, so that counts only where no baseline was named.
            opponent = "a baseline" if signs["a baseline"] else "its start"
            own = signs[opponent]
            lost = f", and lost {own.count(-1)}" * (-1 in own)
            found[name].append(
                f"{where}, it won {own.count(1)} of {len(own)} against {opponent}{lost}."
            )
    return {name: " ".join(sentences) for name, sentences in sorted(found.items())}


def _comparisons(page: str) -> dict[str, dict[str, list[int]]]:
    """By method and opponent: 1 for each clear lead, -1 for each clear loss, and otherwise 0."""
    signs: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    text = (CHECKOUT / "docs/explanation" / page).read_text(encoding="utf-8")
    for lab, table in _TABLE.findall(text):
        lines = [line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("| ")]
        for row in (dict(zip(lines[0], cells, strict=False)) for cells in lines[1:]):
            arms = read_params(CHECKOUT / f"recipes/{lab or row['Recipe'].strip('`')}.yaml")
            for low, high, other in _LEAD.findall(
                row["Difference" if lab else "Over its baseline"]
            ):
                opponent = "a baseline" if other in arms["students"] else "its start"
                sign = (float(low) > 0) - (float(high) < 0)
                signs[row["Method"].strip("`")][opponent].append(sign)
    return signs
