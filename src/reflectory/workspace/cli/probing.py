"""Probing arms from the command line."""

import json
import subprocess
import sys

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.report.verdict import measured
from reflectory.storage import read_json
from reflectory.workspace import layout
from reflectory.workspace.commands import tool, tool_environment
from reflectory.workspace.config.params import read_params


def print_probes(arms: list[str], as_json: bool) -> None:
    """Makes the teachers and mined data first, if need be. It trains no student."""
    params = read_params()
    if params["probe"] is False:
        raise ReflectoryError("Probes are switched off. Take `probe: false` out of params.yaml.")
    known = params["students"] if isinstance(params["students"], dict) else {}
    for arm in arms:
        if arm not in known:
            raise ReflectoryError(f"`students` has no arm '{arm}'. {suggest(arm, known)}")
    if not (arms := arms or list(known)):
        raise ReflectoryError("`students` has no arm to probe.")
    command = [*tool("dvc"), "repro", *(f"probe@{arm}" for arm in arms)]
    if subprocess.run(command, stdout=sys.stderr, env=tool_environment()).returncode:
        raise ReflectoryError("A stage failed, for the reason above.")
    probes = {arm: read_json(layout.PROBES / f"{arm}.json") for arm in arms}
    if as_json:
        print(json.dumps(probes, indent=2))
        return
    for arm, probed in probes.items():
        print(f"{arm}: {probed['advice']}")
        for finding in probed["findings"]:
            print(f"  {finding['name']}: {measured(finding)}. {finding['advice']}")
