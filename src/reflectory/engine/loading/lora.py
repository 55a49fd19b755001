"""LoRA, through peft. Importing peft takes a while, so only code that uses it does."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

from reflectory.engine.loading.multimodal import text_modules
from reflectory.engine.loading.precision import lower_weights
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError
from reflectory.settings import Settings

ADAPTER_CONFIG = "adapter_config.json"


class Adapter(Settings):
    """Trains LoRA in place of the whole model."""

    rank: PositiveInt = 16
    """The rank of each LoRA update, which peft calls `r`."""
    alpha: PositiveFloat = 32
    """The LoRA update is multiplied by alpha / rank. peft calls this `lora_alpha`."""
    modules: tuple[str, ...] = ()
    """The modules to adapt, by names such as `q_proj`. By default, these are all the linear layers
    of the text model except the output head. Where a model stacks its experts, as Qwen3's
    mixtures do, peft also adapts those and their routers."""
    merge: bool = True
    """Save the model with the adapter merged in, and the adapter itself in `adapter/`. If false,
    only the adapter is saved, which is allowed for students but not for teachers."""

    def attach(self, policy: LanguageModel, seed: int) -> None:
        """From here on, only the adapter is trained."""
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            target_modules=list(self.modules) or "all-linear",
            exclude_modules=None if self.modules else _unfit_for_adapters(policy.network) or None,
        )
        network = policy.network
        torch.manual_seed(seed)
        try:
            policy.adapter = get_peft_model(network, config).eval()
        except ValueError as error:
            reason = str(error).partition("\n")[0]
            raise ReflectoryError(f"adapter.modules do not fit {policy.name}: {reason}") from error
        adapted = policy.adapter.targeted_module_names
        for name in self.modules:
            if not any(f".{target}".endswith(f".{name}") for target in adapted):
                raise ReflectoryError(f"adapter.modules: {policy.name} has no module '{name}'.")
        if {network.get_input_embeddings(), network.get_output_embeddings()} & {*_layers(network)}:
            raise ReflectoryError(
                "adapter.modules cannot include the embeddings or the head: many models tie the "
                "two, and merging would change both."
            )
        config.target_modules = sorted(config.target_modules or ())  # a set's order varies
        config.exclude_modules = sorted(config.exclude_modules or ()) or None
        lower_weights(network, policy.dtype)


def _unfit_for_adapters(network: Any) -> list[str]:
    """Linear layers that text never reaches, or that do more than multiply, as a router does."""
    of_text = set(text_modules(network))
    return [
        name
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear)
        and (module not in of_text or "Router" in type(module).__name__)
    ]


def _layers(network: Any) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in network.modules() if isinstance(module, BaseTunerLayer)]


def with_adapter_off(policy: LanguageModel) -> LanguageModel:
    """The model that the adapter was attached to, on the same weights in memory."""
    twin = policy.frozen_copy()
    for layer in _layers(twin.network):
        layer.enable_adapters(False)
    return twin


def adapter_base(folder: Path) -> Path | None:
    """The model that this folder is an adapter for, if it is one."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    return Path(config["base_model_name_or_path"])


def merged(base: Any, folder: Path) -> Any:
    from peft import PeftModel

    network = PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    return network.requires_grad_(True)  # peft froze it, unlike any other model that is loaded
