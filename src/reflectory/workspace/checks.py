"""Everything about a recipe that can be refused before any weights are loaded."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from reflectory.endpoints import Endpoint
from reflectory.engine.loading import load_tokenizer
from reflectory.engine.vocabulary import require_same_ordinary_tokens
from reflectory.errors import ReflectoryError
from reflectory.mining.importing import CONTAMINATED, ImportedTraces
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tasks.environments.sessions import describe
from reflectory.tasks.overlap import TestProblems
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.paths import matching_files
from reflectory.tasks.sources import Source
from reflectory.workspace.params import mistakes
from reflectory.workspace.recipe import Recipe, load_recipe

SMALL_BYTES = 20_000_000


def check_recipe() -> Recipe:
    recipe = load_recipe()
    of_data = _missing_files, _unusable_graders, _unusable_environments, _contaminated_traces
    for find in (*of_data, _unusable_models, _overlong_replies, _mismatched_tokenizers):
        if found := list(find(recipe)):
            raise mistakes(found)
    for reminder in dict.fromkeys(_missing_keys(recipe)):
        note(reminder)
    return recipe


def require_readable_data(recipe: Recipe) -> None:
    """Small files on this machine. `dvc repro` leaves this to curation, which reads them all."""
    for key, data in recipe.data_files().items():
        paths = [Path(path).expanduser() for path in matching_files(data.file)] if data.file else []
        if isinstance(data, Source) and 0 < sum(p.stat().st_size for p in paths) <= SMALL_BYTES:
            try:
                data.entries()
            except ReflectoryError as error:
                raise mistakes([f"{key}: {error}"]) from None


def _missing_files(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        if data.file is not None and not matching_files(data.file):
            yield f"{key}.file: there is no file '{data.file}' (looking from {Path.cwd()})."
    for name, model in recipe.models.items():
        if model.folder is not None and not (model.files(weights=False) / "config.json").is_file():
            yield f"models.{name}.folder: '{model.folder}' is not a folder with a config.json."


def _unusable_graders(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        try:
            if data.grader.function:
                data.grader.arguments()
        except ReflectoryError as error:
            yield f"{key}.grader: {error}"


def _unusable_environments(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        try:
            # A corpus on the hub is left to curation, which downloads it.
            if isinstance(data, Source) and data.environment and not data.environment.needs_hub:
                describe(data.environment)
        except ReflectoryError as error:
            yield f"{key}.environment: {error}"


def _contaminated_traces(recipe: Recipe) -> Iterator[str]:
    """Only files on this machine are read. The stage itself checks against every test problem."""
    imported = {n: t for n, t in recipe.traces.items() if isinstance(t, ImportedTraces) and t.file}
    for benchmark, source in recipe.data.test.items():
        if imported and source.file:
            tested = TestProblems(Problem(e.question) for e in source.entries() if e.question)
            for name in (
                name for name, traces in imported.items() if traces.are_all_tested(tested)
            ):
                yield f"traces.{name}, against data.test.{benchmark}: {CONTAMINATED}"


def _missing_keys(recipe: Recipe) -> Iterator[str]:
    """No mistake yet: the stage may be cached, or run on another machine."""
    layers = recipe.data_files(), recipe.traces, recipe.mined, recipe.arms()
    entries: list[Settings] = [entry for layer in layers for entry in layer.values()]
    for _, block in (found for entry in entries for found in entry.blocks()):
        try:
            if isinstance(block, Endpoint):
                block.key()
        except ReflectoryError as error:
            yield str(error)


def _unusable_models(recipe: Recipe) -> Iterator[str]:
    for name, model in recipe.models.items():
        try:
            model.parameter_count()
        except ReflectoryError as error:
            yield f"models.{name}: {error}"


def _overlong_replies(recipe: Recipe) -> Iterator[str]:
    wanted = [("evaluation", name, recipe.evaluation.max_new_tokens) for name in recipe.models]
    for key, arm in recipe.arms().items():
        longest = max((phase.training.max_new_tokens for phase in arm.schedule), default=1)
        wanted.append((key, recipe.origin(arm.start), longest))
    for key, name, tokens in wanted:
        config = recipe.models[name].architecture().get_text_config()
        if tokens >= (context := getattr(config, "max_position_embeddings", None) or 2**31):
            yield f"{key}: max_new_tokens leaves no room for a prompt in {name}'s {context} tokens."


def _mismatched_tokenizers(recipe: Recipe) -> Iterator[str]:
    @cache
    def tokenizer(name: str) -> Any:
        return load_tokenizer(recipe.models[name].files(weights=False))

    for key, arm in recipe.arms().items():
        student = recipe.origin(arm.start)
        for reference in arm.references(f"{key}."):
            if not reference.target.scores_tokens:
                continue
            scorers = (
                recipe.pair(reference.name) if reference.target.kind == "pair" else [reference.name]
            )
            for teacher in map(recipe.origin, scorers):
                origins = [recipe.models[student], recipe.models[teacher]]
                learnt = {origin.new_tokenizer_kind for origin in origins}
                if len(learnt) > 1:
                    yield (
                        f"{reference.key}: '{reference.name}' cannot score the student's tokens: "
                        f"the tokenizers of '{teacher}' and '{student}' differ. A model made from "
                        "`config` shares one only with another of the same `vocabulary`, or "
                        "where both have a `corpus`."
                    )
                elif any(origin.shape for origin in origins):
                    continue  # the arm's first stage compares them, once they are downloaded
                elif learnt == {None} and teacher != student:
                    try:
                        require_same_ordinary_tokens(
                            tokenizer(student), tokenizer(teacher), reference.name
                        )
                    except ReflectoryError as error:
                        yield f"{reference.key}: {error}"
