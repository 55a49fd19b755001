"""A server reads images as the trainer does."""

import seeing
import serving
import tiny

from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.tasks.problems import Problem


def test_its_log_probabilities_are_those_of_the_local_model_for_each_image():
    folder = seeing.folder("idefics3", served=True)
    resources = serving.resources({"seer": folder}, name="vllm")
    asked = [
        f"{seeing.image(1)}What?",
        f"{seeing.image(2)}What?",
        f"Is {seeing.image(1)} or {seeing.image(3, (40, 16))} it?",
    ]
    with resources.generating("seer") as generator:
        made = generate(
            generator, [Request(Problem(q)) for q in asked], Sampling(max_new_tokens=5), 0
        )
    model = resources.model("seer")
    expected = score(View(model), made, model, 1.0, 4096).sampled
    found = [p for t in made for p in t.sampler_logprobs[t.prompt_length :]]
    tiny.assert_close(expected, found, 1e-3)
