"""Checkpoints that also read images. They are kept whole, and only their text part is trained."""

import shutil
from pathlib import Path
from typing import Any


def network_class(config: Any) -> Any:
    """The auto class that keeps all of a checkpoint, so that it is saved as what it was."""
    import transformers

    kind = type(config)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None)
    if whole and not config.is_encoder_decoder:
        is_named = whole.__name__ in (config.architectures or ())
        if is_named or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def text_trunk(network: Any) -> Any:
    """The language model's embeddings and layers, without its head."""
    trunk = network.get_decoder()
    # Llama 4 gives its text model with the head on.
    return getattr(trunk, "model", trunk) if hasattr(trunk, "lm_head") else trunk


def text_modules(network: Any) -> list[Any]:
    """All of a network's modules, but for those that only images reach."""
    config = getattr(network, "config", None)
    if config is None or config.get_text_config() is config:
        return [*network.modules()]
    return [*text_trunk(network).modules(), *network.get_output_embeddings().modules()]


def copy_processor_files(network: Any, folder: Path) -> None:
    """Servers refuse such a model without the files that say how it prepares images."""
    if network.name_or_path and network.config.get_text_config() is not network.config:
        for file in Path(network.name_or_path).glob("*processor_config.json"):
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
