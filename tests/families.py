"""The chat templates that TRL ships, read from the installed package, on a tiny tokenizer."""

import copy
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiny
from tokenizers import AddedToken

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

# Templates come without tokenizers. Markers of these shapes are made control tokens, and those in
# STOPS stand for the stop tokens of each family's generation config.
CONTROL = re.compile(
    r"<[|｜][\w▁]+[|｜]>|<\|(?:\w+|\"\|)>|<\w+\|>|<(?:start|end)_of_\w+>|</assistant>"
    r"|\[/?(?:INST|THINK|TOOL_CALLS|ARGS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT)\]"
)
STOPS = {
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "olmo3": ["<|im_end|>"],
}


def template_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_of(name):
    tokenizer, template = copy.deepcopy(tiny.shared_tokenizer()), template_of(name)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    controls = sorted(set(CONTROL.findall(template)) | {"<|im_start|>", "<|im_end|>"})
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in controls])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


@cache
def chat_of(name, system=None, **options):
    tokenizer = tokenizer_of(name)
    stops = next((stops for family, stops in STOPS.items() if name.startswith(family)), [])
    settings = ChatSettings(system=system, template_options=options)
    return Chat(tokenizer, settings, tokenizer.convert_tokens_to_ids(stops))


def spelt(chat, tokens):
    return chat.tokenizer.decode(tokens)


def offers(chat, tools):
    """Whether the template shows these tools. If not, the question does, in plain words."""
    return chat._calling(tools) is not None
