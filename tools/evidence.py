"""Sum up, for each method, the comparisons in the manual's tables of results."""

import re
from collections import defaultdict

from blocks import CHECKOUT

from reflectory.workspace.config.params import read_params

PAGES = {"On SmolLM2": "results.md", "In the lab": "lab-results.md"}
_TABLE = re.compile(r"<!-- (?:results|claims: (\w+)) -->\n(.*?)<!-- end -->", re.DOTALL)
_STRATEGIES = re.compile(r"<!-- strategies: \w+ -->\n(.*?)<!-- end -->", re.DOTALL)
_INTERVAL = re.compile(r"\[([-+][\d.]+), ([-+][\d.]+)\]")
_LEAD = re.compile(r"\[([-+][\d.]+), ([-+][\d.]+)\]\** over `(\w+)`")


def measured() -> dict[str, str]:
    found = defaultdict(list)
    for where, page in PAGES.items():
        for name, signs in _comparisons(page).items():
            # To beat the start says little, so that counts only where no baseline was named.
            opponent = next(one for one in ("a baseline", "a vote", "its start") if signs[one])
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
        for row in _rows(table):
            arms = read_params(CHECKOUT / f"recipes/{lab or row['Recipe'].strip('`')}.yaml")
            for low, high, other in _LEAD.findall(
                row["Difference" if lab else "Over its baseline"]
            ):
                opponent = "a baseline" if other in arms["students"] else "its start"
                signs[row["Method"].strip("`")][opponent].append(_sign(low, high))
    for row in (row for table in _STRATEGIES.findall(text) for row in _rows(table)):
        vote = row["Over a vote at like cost"]
        for low, high in _INTERVAL.findall(vote or row["Over its start"]):
            opponent = "a vote" if vote else "its start"
            signs[row["Method"].strip("`")][opponent].append(_sign(low, high))
    return signs


def _rows(table: str) -> list[dict[str, str]]:
    lines = [line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("| ")]
    return [dict(zip(lines[0], cells, strict=False)) for cells in lines[1:]]


def _sign(low: str, high: str) -> int:
    return (float(low) > 0) - (float(high) < 0)
