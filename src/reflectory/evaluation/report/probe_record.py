"""What probes spent, and how often their verdicts were right."""

from collections.abc import Mapping, Sequence

from reflectory.evaluation.report.rows import Row, headline
from reflectory.evaluation.report.tables import markdown
from reflectory.evaluation.report.verdict import gain

# Whether a verdict expects the arm to beat its start. Any other says neither, and so is a miss.
_EXPECTS_GAIN = {"promising": True, "no_gain": False, "harmful": False}


def spending(probed: Row) -> str:
    """Nothing if no pilot ran, since only that shows what the arm would cost."""
    if not (pilot := probed.get("pilot")):
        return ""
    steps = f"{pilot['steps']} step{'s' * (pilot['steps'] != 1)}"
    return (
        f"The probe cost about {probed['share']:.0%} of one run of the arm. Its pilot of {steps} "
        f"cost {pilot['share']:.0%}, with its validation."
    )


def probes_table(probes: Mapping[str, Row], rows: Sequence[Row]) -> str:
    """An arm helped if it clearly gained on a benchmark."""
    cells, outcomes, shares, pilots = [], list[tuple[bool | None, bool]](), [], []
    for arm, probed in probes.items():
        if probed["verdict"] == "not_probed":
            continue
        own = (row for row in rows if row["name"] == arm)
        best = max(own, key=lambda row: headline(row).gain_low)
        expected, helped = _EXPECTS_GAIN.get(probed["verdict"]), headline(best).direction > 0
        outcomes.append((expected, helped))
        cells.append(
            [
                f"{arm} ({best['method']})",
                "can't tell" if expected is None else probed["verdict"].replace("_", " "),
                f"{gain(best)} on `{best['benchmark']}`",
                "yes" if expected == helped else "no",
            ]
        )
        if (whole := best["cost"].get("flops")) and "flops" in probed["cost"]:
            shares.append(probed["cost"]["flops"] / whole)
            pilots.append((probed.get("pilot") or {}).get("flops", 0) / whole)
    if not cells:
        return ""

    def score(count: int) -> str:
        return f"{count} of {len(cells)} arms ({count / len(cells):.0%})"

    text = (
        f"The probe's verdict was right on {score(sum(a == b for a, b in outcomes))}, counting "
        f'"can\'t tell" as a miss ({sum(expected is None for expected, _ in outcomes)} of them). '
        f'Always saying "helps" would be right on {score(sum(helped for _, helped in outcomes))}.'
    )
    if left_out := len(probes) - len(cells):
        text += f" Arms that were not probed are left out ({left_out})."
    if shares:
        text += (
            f" A probe cost {min(shares):.0%} to {max(shares):.0%} of the FLOP of one run of its "
            f"arm, and a pilot at most {max(pilots):.0%}."
        )
    heads = ["Arm", "Verdict", "Surest gain over its start", "Right"]
    return f"{text}\n\n{markdown(heads, cells)}"
