"""The sampler, scorer and trainer against transformers' own forward pass."""

import pytest
import tiny
import torch

from reflectory.engine.attempts import roll_out
from reflectory.engine.cpu import decoding
from reflectory.engine.generation import decoders
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.loading.trials import try_fast_paths
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.training.losses.policy_gradient import likelihood

REQUESTS = [Request(problem) for problem in tiny.PROBLEMS[:3] for _ in range(3)]


@pytest.fixture(scope="module", params=[*tiny.SHARING, *tiny.PLAIN])
def case(request):
    model, plain = tiny.model(request.param), tiny.network(request.param)
    model.chat.stop_ids += tuple(range(20, 50))  # so that rows end at different times
    sampling = Sampling(max_new_tokens=12, temperature=0.7, batch_rows=4)
    trajectories = roll_out(LocalGenerator(model), REQUESTS, sampling, seed=0)
    expected = torch.cat(
        [
            tiny.plain_logprobs(plain, t.tokens, 0.7)[
                range(t.prompt_length - 1, len(t.tokens) - 1), t.tokens[t.prompt_length :]
            ]
            for t in trajectories
        ]
    )
    return request.param, model, plain, trajectories, expected


def test_prefixes_are_shared_where_that_is_exact(case):
    name, model, *_ = case
    assert model.shares_prefixes == (name in tiny.SHARING)


def test_sampler_agrees_with_transformers(case):
    *_, trajectories, expected = case
    assert len({len(t.trained_positions) for t in trajectories}) > 1
    found = [t.sampler_logprobs[p] for t in trajectories for p in t.trained_positions]
    tiny.assert_close(found, expected)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("batch_rows", [1, 3, 7, 64])
def test_rows_that_read_their_prompt_together_sample_the_same(
    architecture, batch_rows, monkeypatch
):
    model = tiny.model(architecture)
    model.chat.stop_ids += tuple(range(20, 50))
    requests, found = REQUESTS * 2, []
    for threshold in (10**6, 0):
        monkeypatch.setattr(decoding, "GROUPED_FROM", threshold)
        monkeypatch.setattr(decoders, "PREFILL_TOKENS", 50)
        cache = decoding._cache_for(model, tiny.inputs([[1]] * 4), 4)
        assert isinstance(cache, decoding.GroupedCache) == (not threshold)
        made = roll_out(
            LocalGenerator(model),
            requests,
            Sampling(max_new_tokens=40, batch_rows=batch_rows),
            seed=0,
        )
        found.append([t.sampler_logprobs[p] for t in made for p in t.trained_positions])
    tiny.assert_close(*found)


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_scores_agree_with_transformers_whatever_the_batch_mates(case, micro_batch_tokens):
    _, model, _, trajectories, expected = case
    scores = score(View(model), trajectories, model, 0.7, micro_batch_tokens)
    tiny.assert_close(scores.sampled, expected)


def test_gradients_agree_with_transformers(case):
    _, model, plain, trajectories, expected = case
    (-expected.mean()).backward()
    step = tiny.step_for(model, temperature=0.7)
    _, gradient = tiny.loss_and_gradient([likelihood], step, trajectories)
    tiny.assert_close(gradient, tiny.flat_gradient(plain.parameters()), 1e-3)


def test_saved_model_loads_with_plain_transformers(case, tmp_path):
    _, model, plain, trajectories, _ = case
    save_model(model, tmp_path)
    loaded = tiny.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = trajectories[0].tokens
    tiny.assert_close(tiny.plain_logprobs(loaded, tokens), tiny.plain_logprobs(plain, tokens))
    assert loaded.generation_config.eos_token_id == list(model.chat.stop_ids)


def test_unsteady_special_tokens_do_not_cost_a_model_its_shortcuts():
    def unsteady(_, given, output):
        return output + (given[0] < 16)[..., None] * torch.randn_like(output)

    model = tiny.model()
    model.network.set_attn_implementation("sdpa")
    model.network.get_input_embeddings().register_forward_hook(unsteady)
    try_fast_paths(again := LanguageModel(model.network, model.chat))
    assert again.shares_prefixes
