"""A model's processor, which turns an image into pixels and into the tokens that stand for it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from reflectory.engine.model_input import placeholders
from reflectory.errors import ReflectoryError
from reflectory.images.pictures import picture, size_of


class ImageProcessing:
    """Nothing is loaded until the first image comes, so a run on text pays nothing for it."""

    def __init__(self, config: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.config, self.tokenizer, self.options = config, tokenizer, options
        self.placeholder_id: int = config.image_token_id
        self._expansions: dict[tuple[int, int], tuple[str, int]] = {}  # by an image's size

    @classmethod
    def of(
        cls, config: Any, tokenizer: Any, options: Mapping[str, Any]
    ) -> "ImageProcessing | None":
        """None for a model that reads only text."""
        is_token = getattr(config, "image_token_id", None) in tokenizer.added_tokens_decoder
        return cls(config, tokenizer, options) if is_token else None

    @cached_property
    def processor(self) -> Any:
        from transformers import PROCESSOR_MAPPING

        folder = self.config.name_or_path
        try:
            whole = PROCESSOR_MAPPING[type(self.config)]
            # The part for videos would need torchvision, which would also resize in another way.
            parts = classmethod(lambda _: ["image_processor", "tokenizer"])
            kind: Any = type(whole.__name__, (whole,), {"get_attributes": parts})
            loaded = kind.from_pretrained(folder, backend="pil", **self.options)
        except Exception as error:  # each family's processor fails in its own way
            reason = str(error).strip().partition("\n")[0]
            raise ReflectoryError(
                f"Cannot load the image processor of {folder}: {reason}"
            ) from error
        known = [*dir(loaded), *dir(loaded.image_processor)]
        for key in self.options.keys() - known:
            if close := get_close_matches(key, known, n=1, cutoff=0.8):  # or it is another model's
                raise ReflectoryError(
                    f"chat.image_options: the processor has no '{key}'. Did you mean '{close[0]}'?"
                )
        return loaded

    def save(self, folder: Path) -> None:
        """With its options, so that whoever loads the model prepares images in the same way."""
        folder.mkdir(parents=True, exist_ok=True)
        self.processor.to_json_file(folder / "processor_config.json")
        self.processor.image_processor.save_pretrained(folder)

    @property
    def token(self) -> str:
        """What a chat template writes for an image, and the processor then expands."""
        return str(self.processor.image_token)

    def processed(self, image: Any) -> dict[str, Any]:
        """All that the model's forward pass takes for a prompt of only this Pillow image."""
        asked = {"text": [self.token], "images": [[image]], "add_special_tokens": False}
        return dict(self.processor(**asked, return_tensors="pt"))

    def expansion(self, reference: str) -> tuple[str, int]:
        """The markup that takes the place of `token`, and how many placeholders it holds."""
        if (size := size_of(reference)) not in self._expansions:
            ids = self.processed(picture(reference))["input_ids"][0].tolist()
            markup = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._expansions[size] = markup, ids.count(self.placeholder_id)
        return self._expansions[size]

    def with_placeholders(self, ids: Sequence[int], references: Sequence[str]) -> list[int]:
        """The tokenizer's ids for a text with these images, each with placeholders of its own."""
        own = [token for one in references for token in placeholders(one, self.expansion(one)[1])]
        assert ids.count(self.placeholder_id) == len(own)
        waiting = iter(own)
        return [next(waiting) if token == self.placeholder_id else token for token in ids]
