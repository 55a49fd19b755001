"""Probing arms from the command line."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.report.probe_record import probes_table, spending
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
        if spent := spending(probed):
            print(f"  {spent}")


def print_probe_score(workspaces: Sequence[Path]) -> None:
    """Of the probes and the report that each workspace holds. It runs no stage."""
    probes, rows = {}, []
    for folder in {path.resolve(): path for path in workspaces}.values():
        if not (summary := folder / layout.REPORTS / "summary.json").is_file():
            raise ReflectoryError(f"{summary} is missing. Run `dvc repro` in that workspace first.")
        for row in read_json(summary)["results"]:
            stored = folder / layout.PROBES / f"{row['name']}.json"
            if row["role"] == "student" and stored.is_file():
                name = f"{folder}: {row['name']}" if workspaces[1:] else row["name"]
                probes[name] = read_json(stored)
                rows.append(row | {"name": name})
    print(probes_table(probes, rows) or "No arm has a probe with a verdict.")
