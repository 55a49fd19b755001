"""What a stage cost. The report and MLflow both take their figures from here.

There is one clock, which runs while a stage does its own work. It leaves out starting, loading
and saving, which depend on the disk and not on the method, and it leaves out validation.
"""

from statistics import fmean

from reflectory.workspace.tracking.records import Record, producer

MEASURES = ("seconds", "tokens/sampled", "tokens/scored", "tokens/trained")
LOADING = "cost/whole_stage/loading_seconds"
TRAINING_STAGES = ("teach", "distill")
TEACHING_STAGES = ("teach", "trace", "mine")


def own_cost(record: Record) -> dict[str, float]:
    """For training, that of its steps, as the mean over its repeats."""
    if record.history or record.kind in TRAINING_STAGES:
        runs = [record.history, *record.further_histories]
        return {
            name: fmean(sum(step.get(name, 0) for step in run) for run in runs) for name in MEASURES
        }
    cost = _whole_stage(record)
    if LOADING in record.metrics:
        cost["seconds"] -= record.metrics[LOADING]
    return cost


def teachers_seconds(record: Record, records: list[Record]) -> float:
    """To make the teachers, traces and mined data that it read, at any remove. Each counts once."""
    behind, pending = dict[str, Record](), [record]
    while pending:
        for path, dvc_hash in pending.pop().inputs.items():
            maker = producer(records, path, dvc_hash)
            if maker and maker.kind in TEACHING_STAGES and maker.stage not in behind:
                behind[maker.stage] = maker
                pending.append(maker)
    return sum(own_cost(behind[stage])["seconds"] for stage in sorted(behind))


def cost_metrics(record: Record) -> dict[str, float]:
    """In place of a finished record's own, which count all that its stage did."""
    return {
        **{f"cost/{name}": value for name, value in own_cost(record).items()},
        **{f"cost/whole_stage/{name}": value for name, value in _whole_stage(record).items()},
    }


def _whole_stage(record: Record) -> dict[str, float]:
    counted = (name for name in MEASURES if f"cost/{name}" in record.metrics)
    return {name: record.metrics[f"cost/{name}"] for name in counted}
