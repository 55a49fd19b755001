"""Have a model attempt the training problems, and store every graded attempt."""

from reflectory.mining.traces import Trace
from reflectory.tasks.curation import read_split
from reflectory.workspace import layout
from reflectory.workspace.model_stage import model_stage

with model_stage() as (stage, resources):
    trace = stage.settings(Trace, f"traces.{stage.key}")
    problems = read_split(layout.CURATED, "train")
    stage.record.metrics |= trace.run(problems, resources, layout.LAYERS["traces"] / stage.key)
