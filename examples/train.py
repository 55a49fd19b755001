"""Teach a small model to give a sum briefly, with GRPO. It takes a few minutes on a CPU."""

import random
import re

from reflectory import compare, evaluate, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 14  # tokens. A reply that is cut off earns no reward.

pairs = [(a, b) for a in range(1, 16) for b in range(a, 16)]
random.Random(0).shuffle(pairs)
rows = [{"prompt": f"Calculate {a} + {b}.", "answer": a + b} for a, b in pairs]
test_rows, train_rows = rows[:48], rows[48:]


def reward(response: str, answer: str) -> bool:
    """The reply's last number must be the sum."""
    return re.findall(r"\d+", response)[-1:] == [answer]


trained = train(
    MODEL,
    train_rows,
    reward,
    method={"name": "grpo", "rollouts": 8},
    steps=10,
    prompts_per_step=4,
    learning_rate=2e-5,
    max_new_tokens=LIMIT,
    output_dir="model",
)

before = evaluate(MODEL, test_rows, reward, max_new_tokens=LIMIT)
after = evaluate(trained, test_rows, reward, max_new_tokens=LIMIT)
print(f"Before: {before.replies[0].response!r}\nAfter:  {after.replies[0].response!r}")
print(compare(after, before))
print(f"The model is in {trained.folder}. AutoModelForCausalLM.from_pretrained loads it.")
