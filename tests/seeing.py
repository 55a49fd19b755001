"""Tiny random vision models of several families, each in a folder with its real processor."""

import copy
import io
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import families
import numpy as np
import serving
import tiny
import torch
import transformers
from PIL import Image
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForImageTextToText

import reflectory
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.resources import Resources

TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
SIGLIP = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
QWEN = {**TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}}
QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
GEMMA_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")
_ROOT = tempfile.TemporaryDirectory()


def picture(seed, size=(24, 24)):
    noise = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(noise)


def saved(image, kind="PNG", **options):
    image.save(written := io.BytesIO(), kind, **options)
    return written.getvalue()


def image(seed, size=(24, 24)):
    return reflectory.image(picture(seed, size))


def _tokenizer(family):
    tokenizer = copy.deepcopy(families.tokenizer_of(family))
    named = GEMMA_TOKENS if family == "gemma3" else QWEN_TOKENS if "qwen" in family else {}
    added = [*named.values()] or [*IDEFICS_TOKENS, *TILES]
    tokenizer.add_tokens([AddedToken(token, special=True) for token in added], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def processor_of(family, tokenizer):
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        pixels = transformers.Idefics3ImageProcessorPil(**sizes)
        return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=4)
    size = {"shortest_edge": 64, "longest_edge": 1024}
    pixels = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    whole = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])  # videos need torchvision
    return type(whole.__name__, (whole,), {"get_attributes": parts})(pixels, tokenizer)


def _config(family, tokenizer):
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": 0}
    text, id_of = {**tiny.SHAPE, **ids, "vocab_size": len(tokenizer)}, tokenizer.get_vocab().get
    if family == "idefics3":
        own = {"text_config": text | {"model_type": "llama"}, "vision_config": SIGLIP}
        own |= {"scale_factor": 2, "image_token_id": id_of("<image>"), "pad_token_id": 0}
    elif family == "gemma3":
        own = {"text_config": text | tiny.SHARING["gemma3_text"], "vision_config": SIGLIP}
        own["text_config"]["final_logit_softcapping"] = None
        own |= {"mm_tokens_per_image": 4}
        own |= {f"{name}_index": id_of(token) for name, token in GEMMA_TOKENS.items()}
    else:
        deep = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        vision = QWEN | (deep if family == "qwen3_vl" else {"fullatt_block_indexes": [1]})
        own = {"text_config": text | MROPE | {"head_dim": 8}, "vision_config": vision}
        own |= {f"{name}_id": id_of(token) for name, token in QWEN_TOKENS.items()}
        own |= {f"vision_{end}_token_id": id_of(f"<|vision_{end}|>") for end in ("start", "end")}
    return AutoConfig.for_model(family, **copy.deepcopy(own))


@cache
def folder(family="idefics3", seed=0, served=False):
    tokenizer, path = _tokenizer(family), Path(_ROOT.name, f"{family}{seed}{served}")
    config = _config(family, tokenizer)
    config.text_config.update(serving.SHAPE if served else {})
    torch.manual_seed(seed)
    network = AutoModelForImageTextToText.from_config(config)
    for weight in network.parameters():
        if weight.ndim == 2 and not weight.any():  # Gemma's projection begins at zero
            torch.nn.init.normal_(weight, std=0.2)
    network.save_pretrained(path)
    processor_of(family, tokenizer).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def model(family="idefics3", seed=0, **chat):
    return Resources({family: folder(family, seed)}, ChatSettings(**chat)).trainable(family)


def own_logprobs(family, messages, reply, seed=0):
    """By transformers alone: the prompt's ids, and each of the reply's log-probabilities.

    A message's content is a list of texts and Pillow images. The placeholder is ruled out.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(family, seed))
    network = AutoModelForImageTextToText.from_pretrained(folder(family, seed))
    pictures = [part for _, parts in messages for part in parts if not isinstance(part, str)]
    listed = [
        {
            "role": role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ],
        }
        for role, parts in messages
    ]
    text = tokenizer.apply_chat_template(listed, add_generation_prompt=True, tokenize=False)
    given = processor_of(family, tokenizer)(
        text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
    )
    prompt, following = given["input_ids"][0].tolist(), torch.tensor([reply])
    given["input_ids"] = torch.cat([given["input_ids"], following], 1)
    del given["attention_mask"]
    for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
        given[name] = torch.cat([given[name], torch.zeros_like(following)], 1)
    with torch.no_grad():
        logits = network(**given).logits[0, len(prompt) - 1 : -1]
    logits[:, network.config.image_token_id] = -torch.inf
    return prompt, logits.log_softmax(-1).gather(-1, following.T)[:, 0]


def furnish(workspace, pictures):
    """Give a workspace the model `seer`, whose replies are short, and `own/rows.jsonl`."""
    shutil.copytree(folder(), workspace.root / "seer")
    config = workspace.root / "seer/generation_config.json"
    stops = {"eos_token_id": [*range(150, 240)]}
    config.write_text(json.dumps(json.loads(config.read_text()) | stops))
    (own := workspace.root / "own").mkdir()
    for seed in range(pictures):
        picture(seed).save(own / f"{seed}.png")
    rows = ({"question": "What is it?", "image": f"{seed}.png"} for seed in range(pictures))
    (own / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
