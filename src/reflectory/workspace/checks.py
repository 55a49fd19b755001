"""Everything about a recipe that can be refused before any weights are loaded."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from reflectory.engine.loading import load_tokenizer
from reflectory.engine.vocabulary import require_same_ordinary_tokens
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Method
from reflectory.settings import Settings
from reflectory.storage import write_json
from reflectory.workspace.commands import user_errors
from reflectory.workspace.fingerprints import code_hashes
from reflectory.workspace.params import mistakes
from reflectory.workspace.recipe import ORDER, Recipe, load_recipe


def check_recipe() -> Recipe:
    recipe = load_recipe()
    for find in (_missing_files, _unusable_models, _overlong_replies, _mismatched_tokenizers):
        if found := list(find(recipe)):
            raise mistakes(found)
    return recipe


def _missing_files(recipe: Recipe) -> Iterator[str]:
    for split, sources in {"train": recipe.data.train, "test": recipe.data.test}.items():
        for name, source in sources.items():
            if source.file is not None and not Path(source.file).expanduser().is_file():
                key = f"data.{split}.{name}.file"
                yield f"{key}: there is no file '{source.file}' (looking from {Path.cwd()})."
    for name, model in recipe.models.items():
        if model.folder is not None and not (model.files(weights=False) / "config.json").is_file():
            yield f"models.{name}.folder: '{model.folder}' is not a folder with a config.json."


def _unusable_models(recipe: Recipe) -> Iterator[str]:
    for name, model in recipe.models.items():
        try:
            model.parameter_count()
        except ReflectoryError as error:
            yield f"models.{name}: {error}"


def _overlong_replies(recipe: Recipe) -> Iterator[str]:
    wanted = [("evaluation", name, recipe.evaluation.max_new_tokens) for name in recipe.models]
    for key, arm in recipe.arms().items():
        longest = max(phase.training.max_new_tokens for phase in arm.schedule)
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
                learnt = {origin.config and origin.vocabulary for origin in origins}
                if len(learnt) > 1:
                    yield (
                        f"{reference.key}: '{reference.name}' cannot score the student's tokens: "
                        f"the tokenizers of '{teacher}' and '{student}' differ. A model made from "
                        "`config` shares one only with another of the same `vocabulary`."
                    )
                elif learnt == {None} and teacher != student:
                    try:
                        require_same_ordinary_tokens(
                            tokenizer(student), tokenizer(teacher), reference.name
                        )
                    except ReflectoryError as error:
                        yield f"{reference.key}: {error}"


def wiring(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Layer -> entry -> the folders that it reads, by name, and the code of its methods."""

    def describe(entry: Settings) -> dict[str, Any]:
        folders = {alias: folder.as_posix() for alias, folder in recipe.reads(entry).items()}
        methods = [block for _, block in entry.blocks() if isinstance(block, Method)]
        files = [Path(inspect.getfile(type(method))) for method in methods]
        return {"folders": folders, "code": code_hashes(*files)}

    return {
        layer: {name: describe(entry) for name, entry in recipe.layer(layer).items()}
        for layer in ORDER[1:]
    }


if __name__ == "__main__":
    with user_errors():
        write_json(Path(sys.argv[1]), {"wiring": wiring(check_recipe())})
