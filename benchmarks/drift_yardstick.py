"""What sizes of drift mean: between two published models, and as training breaks a small one.

The small model is fine-tuned to give a bare number, with larger and larger learning rates. Each row
has its drift, and the share of its greedy replies to the ordinary prompts that have shrunk to a
few tokens.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from reflectory import load_problems, train
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model_input import ModelInput
from reflectory.evaluation.drift import Drift, StartReplies, summarise_drift
from reflectory.evaluation.report.drifts import interval
from reflectory.runs.models import model_folder, resources_of

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LEARNING_RATES = 1e-5, 5e-5, 2e-4
FEW_TOKENS = 8


def row(title, replies: StartReplies, model) -> str:
    drift = summarise_drift([replies.drift_of(model)])
    prompts = [ModelInput(tuple(ids)) for ids in replies.prompts]
    greedy = Sampling(max_new_tokens=FEW_TOKENS + 1, temperature=0)
    written = LocalGenerator(model).generate(prompts, greedy, seed=0)
    short = fmean(len(one.tokens) <= FEW_TOKENS for one in written)
    return f"| {title} | {interval(drift)} | {drift['changed']:.0%} | {short:.0%} |"


def main() -> None:
    resources = resources_of({}, None, None)

    def load(name):
        return resources.frozen(model_folder(str(name)), "model")

    print(f"| From, and to | Drift | Likeliest token differs | Replies under {FEW_TOKENS} tokens |")
    print("|---|---|---|---|")
    print(row("360M, and 135M", Drift().replies_of(load(LARGE)), load(SMALL)), flush=True)
    replies = Drift().replies_of(load(SMALL))
    problems = [
        replace(p, solution=p.answer) for p in load_problems(generator="arithmetic", problems=32)
    ]
    for rate in LEARNING_RATES:
        with tempfile.TemporaryDirectory() as scratch:
            training = {"steps": 8, "prompts_per_step": 4, "learning_rate": rate}
            trained = train(SMALL, problems, method="sft", output_dir=Path(scratch), **training)
            print(row(f"135M, and after {rate:.0e}", replies, load(trained.folder)), flush=True)


if __name__ == "__main__":
    main()
