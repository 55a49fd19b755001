"""Tiny models of every kind that the sampler treats differently, and a check of what it samples."""

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling, TurnHandler
from reflectory.engine.loading.pretrained import wrap

_HEADS = {**tiny.SHAPE, "head_dim": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OPTIONS = {
    **tiny.SHARING,
    **tiny.PLAIN,
    "gpt_oss": {**_HEADS, **_EXPERTS, "sliding_window": 7},
    "qwen3_5_text": {**_HEADS, **_HYBRID}
    | {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    | {f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "granitemoehybrid": {**tiny.SHAPE, **_EXPERTS, **_HYBRID, "shared_intermediate_size": 48}
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "nemotron_h": {**_HEADS, "layers_block_type": ["mamba", "mlp", "attention"], "n_groups": 1}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 8},
    "llama4_text": {**_HEADS, **_EXPERTS, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]}
    | {"floor_scale": 24, "attn_scale": 1.0},
}
# Of unlike lengths. Some are the same, and some share a start.
PROMPTS = [[*range(start, start + n)] for start, n in [(40, 21), (40, 3), (70, 9), (90, 14)] * 2]
SAMPLING = Sampling(max_new_tokens=14, batch_rows=5)


def network(kind, seed=0, **overrides):
    ids = {"eos_token_id": 1, "pad_token_id": None, "bos_token_id": None}
    options = {**OPTIONS[kind], "vocab_size": len(tiny.shared_tokenizer()), **ids, **overrides}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options))


def model(kind, device="cpu", dtype=torch.float32, seed=0, **overrides):
    """Its rows end at different times."""
    built, tokenizer = network(kind, seed, **overrides), tiny.shared_tokenizer()
    wrapped = wrap(built, tokenizer, ChatSettings(), kind, dtype, torch.device(device))
    wrapped.chat.stop_ids += tuple(range(150, 190))
    return wrapped


class Echoes:
    """Episodes of three turns, whose observations have unlike lengths."""

    def __init__(self):
        self.steps = []
        self.handler = TurnHandler(self.observe, room=3 * SAMPLING.max_new_tokens + 16)

    def observe(self, index, action):
        self.steps.append((index, tuple(action)))
        turns = sum(index == earlier for earlier, _ in self.steps)
        return [*range(200, 201 + (3 * index + turns) % 8)] if turns < 3 else []


def play(sampler, sampling=SAMPLING, **options):
    return tiny.sample(sampler, PROMPTS, sampling, 0, turn_handler=Echoes().handler, **options)


@torch.no_grad()
def assert_sampled_from(plain, completions, tolerance=1e-4, prompts=PROMPTS):
    """Their log-probabilities are those of this network's own forward pass, on the CPU."""
    found, expected = [], []
    for prompt, made in zip(prompts, completions, strict=True):
        logprobs = tiny.plain_logprobs(plain, prompt + made.tokens)[len(prompt) - 1 : -1]
        expected.append(logprobs[range(len(made.tokens)), made.tokens])
        found += made.logprobs
    is_sampled = ~torch.tensor(found).isnan()
    tiny.assert_close(torch.tensor(found)[is_sampled], torch.cat(expected)[is_sampled], tolerance)
