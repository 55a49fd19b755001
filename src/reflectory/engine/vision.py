"""Showing images to a model. Its vision encoder is never trained, so its output is kept."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reflectory.engine.chat.image_processing import ImageProcessing
from reflectory.engine.model_input import (
    FIRST_PLACEHOLDER,
    Tokens,
    images_among,
    meaning_of,
    placeholders,
    tokenizers_ids,
)
from reflectory.engine.transfer import upload
from reflectory.errors import ReflectoryError
from reflectory.images.pictures import picture
from reflectory.progress import note

if TYPE_CHECKING:
    from reflectory.engine.model import LanguageModel

MOST_BYTES = 2_000_000_000  # of encoded images that are kept, in the host's memory
_TRIAL = "trial"  # in place of a reference
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class _Encoded:
    features: Tensor  # [placeholders, hidden size]
    deeper: list[Tensor]  # the same for each further layer that they are added to, as in Qwen3-VL
    layout: dict[str, Tensor]  # what else the forward pass needs, such as the shape of its grid

    @property
    def bytes(self) -> int:
        return self.features.nbytes * (1 + len(self.deeper))


class Vision:
    """Copies of a model share it, and so the original's encoder, which is never sharded."""

    def __init__(self, model: "LanguageModel", processing: ImageProcessing) -> None:
        self.model, self.processing = model, processing
        self._kept, self._bytes = OrderedDict[str, _Encoded](), 0
        # Set with the other trials. It compares the two paths on an image's tokens.
        self.find_fault: Callable[[Tokens], str | None] = lambda _: "they were not tried"
        self._token_types: list[str] = []  # the arguments that mark placeholders, if it has any

    @cached_property
    def is_like_text(self) -> bool:
        """Whether an image is only other embeddings, as the fast paths need. A trial tells."""
        from PIL import Image

        model, image = self.model, Image.radial_gradient("L").convert("RGB")
        if not model.shares_prefixes:
            return False
        ids = self.processing.processed(image)["input_ids"][0].tolist()
        own = iter(placeholders(_TRIAL, len(ids)))
        tokens = [next(own) if token == self.processing.placeholder_id else token for token in ids]
        self._keep(_TRIAL, encoded := self._encode(image))
        is_special = encoded.deeper or self._token_types  # which a trial might miss in bfloat16
        fault = "its images have positions or attention of their own" if is_special else None
        fault = fault or self.find_fault(tokens)
        if fault:
            note(f"{model.name} reads images without prefix sharing, and so more slowly: {fault}.")
        return not fault

    def embeddings(self, model: "LanguageModel", tokens: Tokens) -> Tensor:
        """[tokens, hidden size] for a flat row, which may hold only a part of an image."""
        places = [place for place, token in enumerate(tokens) if token >= FIRST_PLACEHOLDER]
        parts = [meaning_of(tokens[place]) for place in places]
        features = {one: self._encoded(one).features for one in dict.fromkeys(dict(parts))}
        rows = torch.stack([features[reference][row] for reference, row in parts])
        ids = upload(tokenizers_ids(tokens, 0), model.device)
        embedded: Tensor = model.network.get_input_embeddings()(ids)
        return embedded.index_copy(0, upload(places, model.device), rows.to(embedded))

    def arguments(self, model: "LanguageModel", rows: Sequence[Tokens]) -> dict[str, Any]:
        """For the network's own forward pass over these rows, which are padded on the right."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        placeholder, device = self.processing.placeholder_id, model.device
        images = [self._encoded(one) for row in rows for one in images_among(row).values()]
        plain = [torch.tensor(tokenizers_ids(row, placeholder)) for row in rows]
        ids = pad_sequence(plain, batch_first=True).to(device)
        output: Any = BaseModelOutputWithPooling()
        features = [one.features.to(device) for one in images]
        output["pooler_output"] = torch.stack(features) if self._is_stacked else features
        layers = zip(*(one.deeper for one in images), strict=True)
        output.deepstack_features = [[part.to(device) for part in layer] for layer in layers]
        return {
            "input_ids": ids,
            "mm_encoder_outputs": {"image": output},
            **{name: (ids == placeholder).long() for name in self._token_types},
            **{n: torch.cat([i.layout[n] for i in images]).to(device) for n in images[0].layout},
        }

    def _encoded(self, reference: str) -> _Encoded:
        if reference not in self._kept:
            self._keep(reference, self._encode(picture(reference)))
        self._kept.move_to_end(reference)
        return self._kept[reference]

    def _keep(self, reference: str, encoded: _Encoded) -> None:
        while self._kept and self._bytes + encoded.bytes > MOST_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].bytes
        self._kept[reference] = encoded
        self._bytes += encoded.bytes

    def _encode(self, image: Any) -> _Encoded:
        """One at a time, so that not even rounding depends on what else is in a batch."""
        model, given = self.model, self.processing.processed(image)
        whole = model.network.base_model
        if "mm_encoder_outputs" not in inspect.signature(whole.forward).parameters:
            raise ReflectoryError(f"{model.name} is of a family whose images are not supported.")
        count = int((given["input_ids"] == self.processing.placeholder_id).sum())
        self._token_types = [name for name in _TOKEN_TYPES if name in given and given[name].any()]
        taken = given.keys() & inspect.signature(whole.get_image_features).parameters.keys()
        # Sampling runs in inference mode, whose tensors an update could not use.
        with torch.inference_mode(False), torch.no_grad(), model.plain_path(), model.autocast():
            on_device = {name: given[name].to(model.device, copy=True) for name in taken}
            output = whole.get_image_features(**on_device, return_dict=True)
            self._is_stacked = isinstance(output.pooler_output, Tensor)
            deeper = getattr(output, "deepstack_features", None) or []
            features, *deeper = (_flat(part).cpu() for part in (output.pooler_output, *deeper))
        if len(features) != count:
            raise ReflectoryError(
                f"The encoder of {model.name} makes {len(features)} tokens of an image, and its "
                f"processor leaves room for {count}. Check `chat.image_options`."
            )
        layout = {name: given[name] for name in taken if not name.startswith("pixel")}
        return _Encoded(features, deeper, layout)


def _flat(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[placeholders, hidden size], from however many tiles."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])


@contextmanager
def rope_offset(network: Any, kept: dict[str, Any]) -> Iterator[None]:
    """Qwen-VL notes on itself how far images have moved its positions. Each row has its own."""
    trunk = network.base_model
    if hasattr(trunk, "rope_deltas"):
        trunk.rope_deltas = kept.get("rope_deltas")
    yield
    kept["rope_deltas"] = getattr(trunk, "rope_deltas", None)
