"""Everything about a recipe that can be refused before any weights are loaded."""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from reflectory.engine.loading import load_tokenizer
from reflectory.engine.vocabulary import require_same_ordinary_tokens
from reflectory.errors import ReflectoryError
from reflectory.storage import write_json
from reflectory.workspace.commands import user_errors
from reflectory.workspace.params import mistakes
from reflectory.workspace.recipe import ORDER, Recipe, load_recipe


def check_recipe() -> Recipe:
    recipe = load_recipe()
    for find in (_missing_files, _unusable_models, _mismatched_tokenizers):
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
            model.architecture()
        except ReflectoryError as error:
            yield f"models.{name}: {error}"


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


def wiring(recipe: Recipe) -> dict[str, dict[str, dict[str, str]]]:
    """Layer -> entry -> the folders that it reads, by name."""
    return {
        layer: {
            name: {alias: folder.as_posix() for alias, folder in recipe.reads(entry).items()}
            for name, entry in recipe.layer(layer).items()
        }
        for layer in ORDER[1:]
    }


if __name__ == "__main__":
    with user_errors():
        write_json(Path(sys.argv[1]), {"wiring": wiring(check_recipe())})
