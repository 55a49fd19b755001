"""A recipe's claims as tables, printed or put in their place in a document."""

import re
from functools import partial
from pathlib import Path

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report.claims import claims_table
from reflectory.evaluation.report.probe_record import probes_table
from reflectory.evaluation.report.results_table import results_table
from reflectory.evaluation.report.strategies import strategies_table
from reflectory.evaluation.report.summary import result_rows
from reflectory.methods.strategy import Strategy
from reflectory.storage import write_text
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.config.validation import load_recipe
from reflectory.workspace.dvc_repo import stale_stages
from reflectory.workspace.stages.report_inputs import gather_probes, gather_subjects

RESULTS, END = "<!-- results -->", "<!-- end -->"


def publish_results(document: Path | None) -> None:
    recipe = _finished_recipe(needs_claims=True)
    subjects = gather_subjects(recipe)
    table = partial(results_table, recipe.claims, subjects, result_rows(subjects), Path.cwd().name)
    if document is None:
        print(table())
    else:
        text = document.read_text(encoding="utf-8")
        earlier = _place(RESULTS, text)
        write_text(document, filled(text, {RESULTS: table(earlier[1] if earlier else "")}))


def publish_claims(document: Path | None) -> None:
    recipe = _finished_recipe(needs_claims=False)
    subjects = gather_subjects(recipe)
    rows = result_rows(subjects)
    tables = {
        "claims": claims_table(recipe.claims, subjects, rows) if recipe.claims else "",
        "strategies": strategies_table(rows),
        "probes": probes_table(gather_probes(recipe), rows),
    }
    if document is None:
        print(*filter(None, tables.values()), sep="\n\n")
    else:
        sections = {f"<!-- {kind}: {Path.cwd().name} -->": text for kind, text in tables.items()}
        write_text(document, filled(document.read_text(encoding="utf-8"), sections))


def _finished_recipe(needs_claims: bool) -> Recipe:
    recipe = load_recipe()
    has_strategy = any(isinstance(arm.method, Strategy) for arm in recipe.students.values())
    if not recipe.claims and (needs_claims or not has_strategy):
        raise ReflectoryError("params.yaml has no `claims`.")
    if stale := stale_stages():
        raise ReflectoryError(f"{stale[0]} is not up to date. Run `dvc repro` first.")
    return recipe


def _place(mark: str, document: str) -> re.Match[str] | None:
    return re.search(f"{re.escape(mark)}((?:(?!<!--).)*){END}", document, re.S)


def filled(document: str, sections: dict[str, str]) -> str:
    """Each text replaces what is between its mark and the end mark that follows."""
    found = {mark: place for mark in sections if (place := _place(mark, document))}
    for mark in sections:
        if mark not in found and (mark in document or not found):
            raise ReflectoryError(f"The document needs a line {mark} and after it a line {END}.")
    for mark, place in sorted(found.items(), key=lambda item: -item[1].start()):
        document = f"{document[: place.start(1)]}\n{sections[mark]}\n{document[place.end(1) :]}"
    return document
