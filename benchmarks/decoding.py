"""Time our sampler and transformers' `generate` on small random models of several families."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.cpu.allocation import keep_freed_memory
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.model_input import ModelInput

VOCABULARY = 8192
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id")),
}
HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256}
FAMILIES = {
    "qwen3": {},
    "gemma2": {},
    "gpt_oss": EXPERTS,
    "qwen3_5_text": HYBRID
    | {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
    | {f"linear_num_{part}_heads": 4 for part in ("key", "value")},
    "granitemoehybrid": HYBRID
    | EXPERTS
    | {"shared_intermediate_size": 256, "mamba_n_heads": 8, "mamba_d_state": 32}
    | {"mamba_chunk_size": 32},
}


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def compare(family: str, given: argparse.Namespace) -> tuple[float, float]:
    """The best time of each. All replies run to the limit, which is `generate`'s best case."""
    torch.manual_seed(0)
    config = partial(AutoConfig.for_model, family, **SHAPE | FAMILIES[family])
    ours, theirs = (AutoModelForCausalLM.from_config(config()).eval() for _ in range(2))
    words = models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w1")
    model = wrap(ours, tokenizer, ChatSettings(), family, device=torch.device("cpu"))
    model.chat.stop_ids = ()
    ids = torch.randint(VOCABULARY, (given.prompts, given.prompt_tokens))
    ids = ids.repeat_interleave(given.rollouts, 0)
    prompts = [ModelInput(tuple(row)) for row in ids.tolist()]
    sampling = Sampling(max_new_tokens=given.new_tokens, batch_rows=len(ids))
    options = {"max_new_tokens": given.new_tokens, "do_sample": True, "top_k": 0}
    contenders = (
        partial(LocalGenerator(model).generate, prompts, sampling, 0),
        partial(theirs.generate, ids, attention_mask=torch.ones_like(ids), **options),
    )
    rounds = [[cpu_seconds(work) for work in contenders] for _ in range(given.repeats)]
    own, other = map(min, zip(*rounds, strict=True))
    return own, other


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--rollouts", type=int, default=1, help="for each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Family | Ours, CPU seconds | `generate`, CPU seconds | Speed-up |\n|---|---|---|---|")
    for family in given.families:
        own, other = compare(family, given)
        print(f"| {family} | {own:.2f} | {other:.2f} | {other / own:.2f} |", flush=True)
