"""Finding, loading and saving models."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.lora import adapter_base, merged
from reflectory.engine.loading.multimodal import copy_processor_files, network_class
from reflectory.engine.loading.precision import Precision, lower_weights
from reflectory.engine.loading.trials import try_fast_paths
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError


def pick_device() -> torch.device:
    """CUDA, else MPS, else the CPU, unless REFLECTORY_DEVICE names one."""
    if chosen := os.environ.get("REFLECTORY_DEVICE"):
        return torch.device(chosen)
    from accelerate import PartialState

    device: torch.device = PartialState().device
    return device


def usual_precision() -> Precision:
    """bf16 on a GPU that computes it natively. Elsewhere it would be slower than fp32."""
    is_gpu = pick_device().type == "cuda"
    return "bf16" if is_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


@contextmanager
def loading(what: str, folder: Path) -> Iterator[Any]:
    # Importing a model class takes seconds, so only code that loads one pays for it.
    import transformers

    transformers.logging.disable_progress_bar()
    if not folder.is_dir():
        raise ReflectoryError(f"Cannot load {what} from {folder}: there is no such folder.")
    try:
        yield transformers
    except Exception as error:  # each file format's library raises errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise ReflectoryError(f"Cannot load {what} from {folder}: {reason}") from error


def load_tokenizer(folder: Path) -> Any:
    with loading("a tokenizer", folder) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Given a config but no tokenizer files, transformers builds an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("it has no tokenizer files")
        # Older vision models keep their template only for their processor.
        if not tokenizer.chat_template and (kept := folder / "chat_template.json").exists():
            tokenizer.chat_template = json.loads(kept.read_bytes())["chat_template"]
        return tokenizer


def load_network(folder: Path, dtype: torch.dtype | str) -> Any:
    with loading("a causal language model", folder) as transformers:
        if base := adapter_base(folder):
            # In bfloat16, most of a small adapter would be rounded away.
            return merged(load_network(base, torch.float32), folder)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        network, report = network_class(config).from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        return network


def without_weights(
    folder: Path, chat: ChatSettings, name: str, dtype: torch.dtype
) -> LanguageModel:
    """A model that a server runs. Here it has only its config and its tokenizer."""
    with loading("a causal language model", folder) as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            network = network_class(config).from_config(config)
        if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
            network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return LanguageModel(network, chat_of(network, load_tokenizer(folder), chat), name, dtype)


def architecture_of(model: str | Path) -> dict[str, Any]:
    """What the config of a folder or a Hub model says of how it computes."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise ReflectoryError(f"Cannot read the config of {model} on this machine.") from error
    incidental = ("_token_id", "_name_or_path", "_version", "dtype", "use_cache", "architectures")
    return {key: value for key, value in config.to_dict().items() if not key.endswith(incidental)}


def wrap(
    network: Any,
    tokenizer: Any,
    chat: ChatSettings,
    name: str,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> LanguageModel:
    lower_weights(network, dtype)
    network = network.to(device or pick_device())
    model = LanguageModel(network, chat_of(network, tokenizer, chat), name, dtype)
    try_fast_paths(model)
    return model


def chat_of(network: Any, tokenizer: Any, settings: ChatSettings) -> Chat:
    configs = network.generation_config, network.config.get_text_config()
    return Chat(tokenizer, settings, declared_stops(*configs), network.config)


def declared_stops(*configs: Any) -> list[int]:
    stop_ids: list[int] = []
    for config in configs:
        declared = getattr(config, "eos_token_id", None)
        stop_ids += [declared] if isinstance(declared, int) else declared or []
    return stop_ids


def save_model(model: LanguageModel, folder: Path, merge: bool = True) -> None:
    """Write a folder that transformers loads, or peft if it is an adapter left unmerged."""
    network = model.network
    if model.adapter:
        save_as_tested(model.adapter, model.chat, folder / "adapter" if merge else folder)
        if not merge:
            return
        network = load_network(folder / "adapter", torch.float32)
    save_as_tested(network, model.chat, folder)


def save_as_tested(network: Any, chat: Chat, folder: Path) -> None:
    """With the chat template and generation config that give the replies of a greedy test."""
    from transformers import GenerationConfig

    tokenizer, texts = copy.copy(chat.tokenizer), chat.template.texts
    tokenizer.chat_template = texts if len(texts) > 1 else texts["default"]
    # A publisher's own config may sample, or penalise repeats. Neither happens here.
    network.generation_config = GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=list(chat.stop_ids),
        pad_token_id=chat.stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
    )
    if chat.images and chat.images.options:
        with writing_to(folder):
            chat.images.save(folder)
    save_folder(network, tokenizer, folder, network.generation_config)  # which peft leaves out


def save_folder(network: Any, tokenizer: Any, folder: Path, *others: Any) -> None:
    with writing_to(folder):
        network.save_pretrained(folder)
        copy_processor_files(network, folder)
        for part in (tokenizer, *others):
            part.save_pretrained(folder)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ReflectoryError(
            f"Cannot write the model to {folder}: {error}. If the disk is full, free some space "
            "and run again."
        ) from error
