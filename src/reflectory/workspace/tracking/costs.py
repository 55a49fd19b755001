"""What a stage cost. The report and MLflow both take their figures from here.

There is one clock, which runs while a stage does its own work. It leaves out starting, loading
and saving, which depend on the disk and not on the method, and it leaves out validation.
"""

from collections.abc import Sequence
from statistics import fmean

from reflectory.workspace.tracking.records import Record, producer

MEASURES = ("seconds", "tokens/sampled", "tokens/scored", "tokens/trained", "flops")
LOADING = "cost/whole_stage/loading_seconds"
TRAINING_STAGES = ("teach", "distill")
TEACHING_STAGES = ("teach", "trace", "mine")


def own_cost(record: Record) -> dict[str, float]:
    """For training, that of its steps, as the mean over its repeats.

    A stored record need not have FLOP. They are then left out, here and in every sum of them.
    """
    if record.history or record.kind in TRAINING_STAGES:
        runs = [record.history, *record.further_histories]
        has_flops = all("flops" in step for run in runs for step in run)
        return {
            name: fmean(sum(step.get(name, 0) for step in run) for run in runs)
            for name in MEASURES
            if has_flops or name != "flops"
        }
    cost = _whole_stage(record)
    if LOADING in record.metrics:
        cost["seconds"] -= record.metrics[LOADING]
    return cost


def charged_cost(record: Record, records: list[Record]) -> dict[str, float]:
    """With the whole of every teacher, trace and mined entry that a training stage read."""
    own, others = own_cost(record), [*map(own_cost, _behind(record, records))]
    cost: dict[str, float] = {"teachers_seconds": sum(other["seconds"] for other in others)}
    if all("flops" in one for one in (own, *others)):
        cost["flops_charged"] = sum(one["flops"] for one in (own, *others))
    return cost


def arms_cost(
    runs: Sequence[Record], students: Sequence[Record], records: list[Record]
) -> dict[str, float]:
    """The mean over an arm's seeds. `students` has one run of each student arm in the recipe.

    What several arms read is shared among the arms, and not among their seeds. Seeds only repeat
    the experiment, so adding some must not make a teacher look cheaper.
    """
    read = [maker.stage for student in students for maker in _behind(student, records)]

    def of_run(run: Record) -> dict[str, float]:
        if "flops_charged" in (cost := charged_cost(run, records)):
            makers = _behind(run, records)
            shares = (own_cost(one)["flops"] / max(read.count(one.stage), 1) for one in makers)
            cost["flops_shared"] = own_cost(run)["flops"] + sum(shares)
        return cost

    costs = [*map(of_run, runs)]
    known = (name for name in costs[0] if all(name in cost for cost in costs))
    return {name: fmean(cost[name] for cost in costs) for name in known}


def of_unknown_size(record: Record, records: list[Record]) -> list[str]:
    """Which of this stage and those behind it asked a hosted model, or imported replies."""

    def is_hosted(value: object) -> bool:
        if isinstance(value, dict):
            return {"url", "name"} <= value.keys() or any(map(is_hosted, value.values()))
        return isinstance(value, list) and any(map(is_hosted, value))

    def is_imported(one: Record) -> bool:
        entry = one.params.get(one.stage.replace("trace@", "traces."), {})
        return one.kind == "trace" and "model" not in entry

    stages = record, *_behind(record, records)
    return [one.stage for one in stages if is_hosted(one.params) or is_imported(one)]


def _behind(record: Record, records: list[Record]) -> list[Record]:
    """What made the teachers, traces and mined data that it read, at any remove, each once."""
    behind, pending = dict[str, Record](), [record]
    while pending:
        for path, dvc_hash in pending.pop().inputs.items():
            maker = producer(records, path, dvc_hash)
            if maker and maker.kind in TEACHING_STAGES and maker.stage not in behind:
                behind[maker.stage] = maker
                pending.append(maker)
    return [behind[stage] for stage in sorted(behind)]


def cost_metrics(record: Record) -> dict[str, float]:
    """In place of a finished record's own, which count all that its stage did."""
    return {
        **{f"cost/{name}": value for name, value in own_cost(record).items()},
        **{f"cost/whole_stage/{name}": value for name, value in _whole_stage(record).items()},
    }


def _whole_stage(record: Record) -> dict[str, float]:
    counted = (name for name in MEASURES if f"cost/{name}" in record.metrics)
    return {name: record.metrics[f"cost/{name}"] for name in counted}
