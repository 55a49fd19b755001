"""Reading a row of summary.json by its benchmark's measure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reflectory.tasks.measures import ACCURACY, MEASURES, Measure, part

Row = dict[str, Any]

_GAINS = ("gain", "gain_low", "gain_high", "over_rival", "over_rival_low", "over_rival_high")


@dataclass(frozen=True)
class Result:
    """A model's value by one measure. A trained one also has a gain over its start."""

    measure: Measure
    value: float
    low: float
    high: float
    gain: float = 0
    gain_low: float = 0
    gain_high: float = 0
    over_rival: float | None = None
    over_rival_low: float = 0
    over_rival_high: float = 0

    @property
    def over_best_prompt(self) -> "Result | None":
        """With the gain over its start's best prompt in place of that over its start."""
        if self.over_rival is None:
            return None
        lead = self.over_rival, self.over_rival_low, self.over_rival_high
        return Result(self.measure, self.value, self.low, self.high, *lead)

    @property
    def direction(self) -> int:
        """1 for a clear gain, -1 for a clear loss, and otherwise 0."""
        return int(self.gain_low > 0) - int(self.gain_high < 0)

    @property
    def level(self) -> str:
        return self.measure.level(self.value, self.high - self.low)

    @property
    def interval(self) -> str:
        return self.measure.interval(self.value, self.low, self.high)

    @property
    def gained(self) -> str:
        return self.measure.difference(self.gain, self.gain_low, self.gain_high)

    def amount(self, value: float, sign: str = "") -> str:
        """A difference, to as many decimals as the gain."""
        return self.measure.number(value, self.gain_high - self.gain_low, sign)


def measure_in(row: Mapping[str, Any]) -> Measure:
    """Of a result or of a comparison. A stored report that names none is of accuracy."""
    return MEASURES[row.get("measure", ACCURACY.name)]


def headline(row: Row) -> Result:
    """What the verdict rests on."""
    if (measure := measure_in(row)) is not ACCURACY:
        return Result(measure, **row["headline"])
    gains = {key: row[key] for key in _GAINS if key in row}
    return Result(measure, row["accuracy"], row["low"], row["high"], **gains)


def rival_of(row: Row) -> Result | None:
    """What a start got with its rival prompt."""
    if not (rival := row.get("rival")):
        return None
    return Result(measure_in(row), rival["value"], rival["low"], rival["high"])


def parts(row: Row) -> dict[str, Result]:
    return {name: Result(part(name), **found) for name, found in row.get("parts", {}).items()}


def metrics_in(row: Row) -> dict[str, float]:
    """For DVC and MLflow, which take flat names."""
    metrics = {key: row[key] for key in ("accuracy", *_GAINS) if key in row}
    others = {part(name).name: found for name, found in row.get("parts", {}).items()}
    if (measure := measure_in(row)) is not ACCURACY:
        others = {measure.name: row["headline"]} | others
    for name, found in others.items():
        metrics[name] = found["value"]
        metrics |= {f"{name}_{key}": found[key] for key in _GAINS if key in found}
    for name in ("rival", "drift"):
        if found := row.get(name):
            metrics |= {name: found["value"]} | {f"{name}_{k}": found[k] for k in ("low", "high")}
    return metrics
