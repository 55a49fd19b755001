"""A prompt with images, as a server takes it. vLLM expands each image's token itself."""

from functools import lru_cache
from typing import Any

from reflectory.engine.chat.image_processing import ImageProcessing
from reflectory.engine.model_input import Tokens, images_among, tokenizers_ids
from reflectory.errors import ReflectoryError
from reflectory.images.pictures import data_url


def prompt_fields(ids: Tokens, images: ImageProcessing) -> dict[str, Any]:
    shown, plain = images_among(ids), tokenizers_ids(ids, images.placeholder_id)

    def encode(text: str) -> list[int]:
        return list(images.tokenizer.encode(text, add_special_tokens=False))

    def decode(token: int) -> str:
        return str(images.tokenizer.decode([token], clean_up_tokenization_spaces=False))

    for position, reference in reversed(shown.items()):
        own = encode(images.expansion(reference)[0])
        start = position - own.index(images.placeholder_id)
        end = start + len(own)
        # Line breaks around an image, as Gemma has, may share a token with those of the text.
        before = decode(plain[start]).removesuffix(decode(own[0]))
        after = decode(plain[end - 1]).removeprefix(decode(own[-1]))
        plain[start:end] = encode(before + images.token + after)
    parts = [{"type": "image_url", "url": _exactly(reference)} for reference in shown.values()]
    return {"token_ids": plain, "content_parts": parts, "return_token_ids": True}


def require_read_alike(ids: Tokens, images: ImageProcessing, answer: dict[str, Any]) -> None:
    if answer["prompt_token_ids"] != tokenizers_ids(ids, images.placeholder_id):
        raise ReflectoryError(
            f"The vLLM server made {len(answer['prompt_token_ids']):,} tokens of a prompt with "
            f"images, which are not the trainer's {len(ids):,}. Give a server of your own the "
            "`chat.image_options` as --mm-processor-kwargs, or use `backend: local`."
        )


@lru_cache(maxsize=32)  # each reply of a group is a request of its own
def _exactly(reference: str) -> str:
    return data_url(reference, is_exact=True)
