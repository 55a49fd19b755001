"""How many steps an arm took in the real environment and in a model of it."""

from collections.abc import Collection
from statistics import fmean

from reflectory.evaluation.report.symptoms import History

_SUMMED = {"real": "steps/real", "mined": "steps/mined", "simulated": "steps/simulated"}


def steps_taken(runs: Collection[History]) -> dict[str, float]:
    """The mean over an arm's runs. It is empty unless it played episodes."""
    found = {
        name: fmean(sum(step.get(key, 0) for step in run) for run in runs)
        for name, key in (_SUMMED if runs else {}).items()
    }
    checks = [one for run in runs for one in [s for s in run if "simulator/wrong" in s][-1:]]
    if checks:
        found["simulator_wrong"] = fmean(step["simulator/wrong"] for step in checks)
        last = (
            [s["reward"] for s in run if s.get("steps/simulated") and "reward" in s] for run in runs
        )
        if rewards := [own[-1] for own in last if own]:
            found["last_reward"] = fmean(rewards)
    return found if any(found.values()) else {}
