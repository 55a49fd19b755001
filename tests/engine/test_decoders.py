"""Families unlike Llama are batched where that is exact, and are never wrong."""

import decoding_cases as cases
import pytest
import tiny
import torch
from decoding_cases import PROMPTS, SAMPLING

from reflectory.engine.cpu import decoding
from reflectory.engine.generation import decoders
from reflectory.engine.generation.variants import Steer
from reflectory.engine.loading.trials import try_fast_paths
from reflectory.engine.model import LanguageModel

SHARING = ["gemma2", "gpt_oss"]
BATCHED = ["qwen3_5_text", "granitemoehybrid", "nemotron_h", "lfm2", "bloom"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=pytest.mark.slow if kind in ("nemotron_h", "bloom") else ())
        for kind in (*SHARING, *BATCHED, "llama4_text")
    ],
)
def case(request):
    return request.param, cases.model(request.param), cases.network(request.param)


def test_all_rows_advance_in_one_pass_where_that_is_exact(case):
    kind, model, _ = case
    assert (model.shares_prefixes, model.decodes_batched) == (kind in SHARING, kind in BATCHED)
    passes = []
    with model.layers()[0].register_forward_hook(lambda *_: passes.append(1)):
        made = tiny.sample(model, PROMPTS, SAMPLING.model_copy(update={"batch_rows": 8}), 0)
    lengths = [len(one.tokens) for one in made]
    assert len(passes) == (sum(lengths) if kind == "llama4_text" else max(lengths))


def test_episodes_agree_with_the_models_own_forward_pass(case, monkeypatch):
    _, model, plain = case
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 24)  # so that reading takes several passes
    cases.assert_sampled_from(plain, cases.play(model))


def test_steering_reaches_the_right_rows(case):
    _, model, plain = case
    shift, ends = torch.linspace(-2, 2, 32), [*"aeinost"]
    made = tiny.sample(model, PROMPTS, SAMPLING, 0, hook=Steer(model, shift.tolist(), 1, ends))
    layer, steered = LanguageModel(plain, model.chat).layers()[0], 0
    for prompt, reply in zip(PROMPTS, made, strict=True):
        at = [any(end in model.chat.decode([token]) for end in ends) for token in reply.tokens]
        added, steered = (
            torch.tensor([False] * len(prompt) + at)[:, None] * shift,
            steered + sum(at),
        )

        def add(_, __, output, added=added):
            (output[0] if isinstance(output, tuple) else output).add_(added)

        with layer.register_forward_hook(add):
            cases.assert_sampled_from(plain, [reply], prompts=[prompt])
    assert steered


def test_sinks_get_their_gradient_through_shared_prefixes():
    model, plain = cases.model("gpt_oss"), cases.network("gpt_oss")
    hidden = model.hidden_states(tiny.inputs(PROMPTS), [[len(prompt) - 1] for prompt in PROMPTS])
    model.logits(hidden).log_softmax(-1)[:, 7].sum().backward()
    sum(tiny.plain_logprobs(plain, prompt)[-1, 7] for prompt in PROMPTS).backward()
    for ours, theirs in zip(model.layers(), plain.model.layers, strict=True):
        tiny.assert_close(ours.self_attn.sinks.grad, theirs.self_attn.sinks.grad, 1e-3)
    tiny.assert_close(*(tiny.flat_gradient(n.parameters()) for n in (model.network, plain)), 1e-3)


def test_a_softcap_holds_where_a_group_would_read_its_prompt_together(monkeypatch):
    monkeypatch.setattr(decoding, "GROUPED_FROM", 0)
    full, prompts = {"layer_types": ["full_attention"] * 2}, PROMPTS[:1] * 4
    made = tiny.sample(cases.model("gemma2", **full), prompts, SAMPLING, 0)
    cases.assert_sampled_from(cases.network("gemma2", **full), made, prompts=prompts)


def test_a_batch_keeps_the_models_own_sliding_windows():
    model, plain = cases.model("gemma2"), cases.network("gemma2")
    model.network.set_attn_implementation("eager")
    model.shares_prefixes, model.decodes_batched = False, True
    cases.assert_sampled_from(plain, cases.play(model))


def test_a_model_that_ignores_padding_is_not_batched_and_says_why(capsys):
    def without_mask(_, given, named):
        return given, {name: value for name, value in named.items() if name != "attention_mask"}

    network = cases.network("lfm2")
    network.model.register_forward_pre_hook(without_mask, with_kwargs=True)
    try_fast_paths(model := LanguageModel(network, cases.model("llama").chat))
    assert "without batched decoding, and so more slowly: a trial's" in capsys.readouterr().err
    cases.assert_sampled_from(cases.network("lfm2"), cases.play(model))
