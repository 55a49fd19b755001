"""What can be told of a grader's model without reading its weights."""

from collections.abc import Iterator
from pathlib import Path

import torch

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.judges.finding import files_of
from reflectory.engine.judges.reward_models import description_of
from reflectory.engine.loading.pretrained import load_tokenizer, loading
from reflectory.engine.loading.sources import ModelSource
from reflectory.errors import ReflectoryError
from reflectory.tasks.graders.base import Grader
from reflectory.tasks.graders.judging import models_of
from reflectory.tasks.graders.local_models import LocalModel


def parameter_count(model: LocalModel) -> int:
    """A model that cannot be used is an error."""
    folder = files_of(model, weights=False)
    if model.is_reward_model:
        return _of_a_classifier(folder)
    Chat(load_tokenizer(folder), ChatSettings())
    return ModelSource(folder=str(folder)).parameter_count()


def unusable_models(grader: Grader) -> Iterator[str]:
    """The key of each of its models that cannot be used, with the cause."""
    for key, model in models_of(grader).items():
        try:
            parameter_count(model)
        except ReflectoryError as error:
            yield f"{key}: {error}"


def _of_a_classifier(folder: Path) -> int:
    config, _ = description_of(folder)
    with loading("a reward model", folder) as transformers, torch.device("meta"):
        return int(
            transformers.AutoModelForSequenceClassification.from_config(config).num_parameters()
        )
