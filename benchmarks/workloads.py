"""What the benchmarks run: prompts, models and the shape of one step."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_TOKENS = 64
LEARNING_RATE = 1e-6
NEGATIVE_TOKENS = 400

# About as long as GSM8K's questions.
QUESTIONS = (
    "A bakery makes 36 trays of rolls each morning, with 14 rolls on a tray. It sells three "
    "quarters of them before noon and gives 18 of the rest to a school. Each remaining roll is "
    "sold for 2 dollars. How much do the remaining rolls bring in?",
    "Marta cycles 12 kilometres to work and the same distance home, five days a week. On "
    "Saturdays she rides twice as far as on a working day, and on Sundays she rests. Her tyres "
    "last for 4,200 kilometres. After how many weeks does she need new ones?",
    "Three friends rent a cabin for 6 nights at 135 dollars a night. They also spend 210 dollars "
    "on food and 60 dollars on fuel. One of them stays for only half of the nights, and so pays "
    "half as much as each of the others. How much does she pay?",
    "In a library, the first shelf holds 48 books, and each shelf after it holds 6 fewer than the"
    " one before. There are five shelves in all. During the holidays, a third of all the books "
    "are lent out and 11 come back. How many books are on the shelves then?",
)


@dataclass(frozen=True)
class Workload:
    method: str
    rollouts: int
    target: float  # times TRL's speed
    with_negative: bool = False
    new_tokens: int = 64
    micro_batches: tuple[int, ...] = (4, 8)  # the sizes that TRL tries
    tries_bf16_sampler: bool = False  # a further run of ours, which the ratio leaves out
    with_images: bool = False  # each prompt has one that no earlier step has shown

    @property
    def replies(self) -> int:
        return len(QUESTIONS) * self.rollouts

    def prompts(self, tokenizer: Any) -> list[str]:
        if not self.with_negative:
            return list(QUESTIONS)
        return [
            f"{question}\n\nThis earlier attempt is wrong:\n{_negative(question, tokenizer)}\n\n"
            "Find its mistake, put it right and give the answer."
            for question in QUESTIONS
        ]


WORKLOADS = {
    "grpo": Workload("grpo", rollouts=8, target=3.5, tries_bf16_sampler=True),
    "opd": Workload("opd", rollouts=4, target=3),
    # TRL is slower on these prompts with micro-batches of 8, and each try takes eight minutes.
    "grpo_long_prompt": Workload(
        "grpo", rollouts=8, target=8, with_negative=True, micro_batches=(4,)
    ),
}

# Not among the usual ones, since it has a model of its own.
WITH_IMAGES = {"grpo_images": Workload("grpo", 8, target=2, micro_batches=(8,), with_images=True)}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}}
IMAGE_OPTIONS = {**ONE_TILE, "do_image_splitting": False, "image_seq_len": 16}


def pictures(step: int) -> list[Any]:
    """One for each question."""
    from reflectory.seeding import random_stream
    from reflectory.tasks.synthetic.scenes import Scenes

    scenes, random = Scenes(pixels=256), random_stream("benchmark", step)
    return [scenes.drawn(scenes.posed("count", random)[0]) for _ in QUESTIONS]


def _negative(question: str, tokenizer: Any) -> str:
    start = int(re.findall(r"\d+", question)[0])
    lines = (
        f"Step {n}: add {n} to {start * n}, which gives {start * n + n}." for n in range(1, 99)
    )
    tokens = tokenizer.encode("\n".join(lines), add_special_tokens=False, verbose=False)
    return str(tokenizer.decode(tokens[:NEGATIVE_TOKENS]))


def alternating_rewards(count: int) -> list[float]:
    """No group is tied, so no rollout can be skipped."""
    return [float(row % 2) for row in range(count)]


# model_type, vocabulary, width, feed-forward width, layers, heads, key heads, head size
SHAPES = {
    "tiny": ("llama", 2048, 32, 64, 2, 4, 2, 8),
    "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, 64),
    "smollm2-360m": ("llama", 49152, 960, 2560, 32, 15, 5, 64),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "qwen3-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128),
    "qwen3-4b": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128),
}


def model_folder(name: str, scratch: Path) -> Path:
    """A hub model, a folder, or a named shape with random weights, which needs no network."""
    from reflectory.engine.loading.sources import ModelSource

    if name not in SHAPES:
        return Path(name) if Path(name).is_dir() else ModelSource(hub=name).files(weights=True)
    if not (folder := scratch / name).exists():
        from reflectory.engine.loading.pretrained import save_folder

        save_folder(*random_model(*SHAPES[name]), folder)
    return folder


def random_model(kind: str, vocabulary: int, *sizes: int) -> tuple[Any, Any]:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    # One token a word, which makes prompts about as long as a real tokenizer would.
    text = " ".join([*QUESTIONS, *map(str, range(1000))])
    words = ["<end>", "<unknown>", *sorted(set(re.findall(r"\w+|[^\w\s]", text)))]
    words += [f"filler{index}" for index in range(vocabulary - len(words))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    )
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip((*names, "num_key_value_heads", "head_dim"), sizes, strict=True))
    config = AutoConfig.for_model(
        kind,
        **shape,
        vocab_size=vocabulary,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config), tokenizer
