"""Each claimed arm beside everything else that could explain its result.

Several recipes fill one such table. A row's last cell says whose it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.claims import EACH_ALONE, Claim
from reflectory.evaluation.report.costs import amount
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.rows import Row
from reflectory.evaluation.report.tables import markdown

ABOUT_EQUAL = 1.2  # the largest ratio of two costs
HEADS = [
    *("Method", "Arm", "Over its start", "Over the best prompt", "Over its baseline"),
    *("Over its control", "FLOP of a run", "Recipe"),
]
LEGEND = (
    f"{EACH_ALONE} The intervals cover both problems and seeds, and a difference is in bold if its "
    "interval is above zero. The best prompt is the start's rival prompt, or its plain one if that "
    "does better. Charged FLOP include all the teachers, traces and mined data that an arm reads, "
    "and shared FLOP divide those among the recipe's arms. Two costs count as equal if neither is "
    f"more than {ABOUT_EQUAL} times the other."
)
_COSTS = {"flops": "own", "flops_charged": "charged", "flops_shared": "shared"}


def results_table(
    claims: Mapping[str, Claim],
    subjects: Sequence[EvaluatedModel],
    rows: Sequence[Row],
    recipe: str,
    earlier: str = "",
) -> str:
    """`earlier` is the table as it was. The rows of its other recipes stay, each in its place."""
    by_name, by_row = {one.name: one for one in subjects}, {row["name"]: row for row in rows}
    cells = [
        [*_Result(by_name[arm], claim, by_name, by_row).cells(), f"`{recipe}`"]
        for arm, claim in claims.items()
    ]
    heads, rule, *ours = markdown(HEADS, cells).splitlines()
    lines = [line.strip() for line in earlier.splitlines() if line.lstrip().startswith("|")]
    if lines and _cells_of(lines[0]) != HEADS:
        raise ReflectoryError(
            "The document's table of results has other columns than this version writes. Delete "
            "the table, and write each recipe's rows again."
        )
    mark = _cells_of(ours[0])[-1]
    is_ours = [_cells_of(line)[-1] == mark for line in lines[2:]]
    place = [*is_ours, True].index(True)
    others = [line for line, own in zip(lines[2:], is_ours, strict=True) if not own]
    return "\n".join([heads, rule, *others[:place], *ours, *others[place:], "", LEGEND])


def _cells_of(line: str) -> list[str]:
    """An editor may have padded them."""
    return [cell.strip() for cell in line.strip("|").split("|")]


@dataclass(frozen=True)
class _Result:
    arm: EvaluatedModel
    claim: Claim
    subjects: Mapping[str, EvaluatedModel]
    rows: Mapping[str, Row]  # by name. What is read of them is the same on every benchmark.

    def cells(self) -> list[str]:
        claim, start = self.claim, self.subjects[str(self.arm.start)]
        rival = start.rival if start.rival and claim.benchmark in start.rival.scores else None
        control = self._over(f"`{claim.control}`", self.subjects[claim.control])
        return [
            f"`{self.arm.method}`",
            self._result(),
            self._over(f"`{start.name}`", start),
            self._over("it", start, rival) if rival else "not tested",
            "; ".join(self._over(f"`{name}`", self.subjects[name]) for name in claim.beats),
            f"{control}, which has {claim.control_has}",
            self._costs(),
        ]

    def _result(self) -> str:
        arm, scores = self.arm, self.arm.scores[self.claim.benchmark]
        found, seeds = scores.estimate(), len(arm.responses)
        shared = " that share a teacher" if arm.shared_teachers else ""
        return (
            f"`{arm.name}`: {scores.measure.interval(found.value, found.low, found.high)} on "
            f"`{self.claim.benchmark}`, with {seeds} seed{'s' * (seeds > 1)}{shared}"
        )

    def _over(self, name: str, *others: EvaluatedModel) -> str:
        """The arm's lead over the best of the others."""
        ours = self.arm.beside(others[0]).scores[self.claim.benchmark]
        theirs = [other.beside(self.arm).scores[self.claim.benchmark] for other in others]
        found = ours.gain_over_best(*theirs)
        lead = ours.measure.difference(found.value, found.low, found.high)
        level = ours.measure.level(max(scores.value for scores in theirs))
        return f"{f'**{lead}**' if found.low > 0 else lead} over {name} at {level}"

    def _costs(self) -> str:
        own = self.rows[self.arm.name]
        baselines = [self.rows[name] for name in self.claim.beats if "cost" in self.rows[name]]
        return "; ".join([_spent(own), *(_spent(row) + _unequal(own, row) for row in baselines)])


def _spent(row: Row) -> str:
    """A kind of cost is named only if it differs from those before."""
    shown: dict[str, str] = {}
    for key, kind in _COSTS.items():
        shown.setdefault(amount(row["cost"].get(key)), kind)
    figures = ", ".join(f"{spent} {kind}" for spent, kind in shown.items())
    hosted = ", without hosted or imported replies" if row["cost_leaves_out"] else ""
    return f"`{row['name']}`: {figures if len(shown) > 1 else next(iter(shown))}{hosted}"


def _unequal(arm: Row, baseline: Row) -> str:
    kinds: dict[str, list[str]] = {}
    for key in ("flops", "flops_charged"):
        ours, theirs = arm["cost"].get(key), baseline["cost"].get(key)
        if None not in (ours, theirs) and max(ours, theirs) > ABOUT_EQUAL * min(ours, theirs):
            ratio = f"{float(f'{ours / theirs:.2g}'):g} times as much" if theirs else "more"
            kinds.setdefault(ratio, []).append(_COSTS[key])
    ratios = " and ".join(f"{ratio} in {' and '.join(own)} FLOP" for ratio, own in kinds.items())
    return f" (**not equal**: `{arm['name']}` takes {ratios})" if kinds else ""
