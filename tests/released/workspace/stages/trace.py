"""Store graded attempts: a model's at the training problems, or imported ones."""

from reflectory.mining.importing import ImportedTraces
from reflectory.mining.kinds import Traces
from reflectory.tasks.curation import read_reserved, read_split
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    traces, out = stage.settings(Traces, f"traces.{stage.key}"), layout.LAYERS["traces"] / stage.key
    problems = read_split(layout.CURATED, "train")
    if isinstance(traces, ImportedTraces):
        stage.record.metrics |= traces.run(problems, read_reserved(layout.CURATED), out)
    else:
        stage.record.metrics |= traces.run(problems, resources, out)
