"""The count of FLOP, against torch's own and against what must not change it."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import catalogue
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from reflectory.engine.attention.prefix_tree import distinct_tokens
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.chunk_scores import score_chunks
from reflectory.engine.generation import sampler
from reflectory.engine.generation.decoders import SharedPrefixDecoder
from reflectory.engine.generation.episodes import encode_prompts, run_episodes
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import save_folder, without_weights
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View, score
from reflectory.engine.spending import FLOPS, SPENT, Size
from reflectory.engine.trajectory import Request
from reflectory.engine.vllm.generation import ServedGenerator
from reflectory.training.losses.signals import Signal

MODEL, SAMPLING = tiny.model(), Sampling(max_new_tokens=6)


def rollouts(model, problems=tiny.PROBLEMS[:3], sampling=SAMPLING):
    requests = [Request(problem, group) for group, problem in enumerate(problems) for _ in range(4)]
    starts = encode_prompts(model, requests, sampling.max_new_tokens)
    return run_episodes(LocalGenerator(model), starts, sampling, 0)


def flops_of(work):
    before = SPENT[FLOPS]
    work()
    return SPENT[FLOPS] - before


@contextmanager
def agreeing_with_torch(tolerance=0.01):
    """On the products with weights. Attention's are batched, so they are other operators."""
    before = SPENT[FLOPS]
    with FlopCounterMode(display=False) as counter:
        yield
    counts, aten = counter.get_flop_counts()["Global"], torch.ops.aten
    expected = sum(counts.get(product, 0) for product in (aten.mm, aten.addmm, aten.addmm_))
    assert expected > 0
    assert SPENT[FLOPS] - before == pytest.approx(expected, rel=tolerance)


def train_on(model, trajectories, micro_batch_tokens=10_000):
    def likelihood(batch):
        return Signal("own", lambda policy, _: -policy.sampled, batch.mask)

    step = tiny.step_for(model, micro_batch_tokens=micro_batch_tokens)
    tiny.loss_and_gradient([likelihood], step, trajectories)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])  # the second ties its head
def test_sampling_scoring_and_training_cost_what_torch_counts(architecture, monkeypatch):
    model = tiny.model(architecture)
    # torch cannot count the products with packed weights that a CPU usually decodes with.
    plain = SharedPrefixDecoder(model, SlotCache(12, model.device))
    monkeypatch.setattr(sampler, "cpu_decoding", lambda *_: nullcontext(plain))
    with agreeing_with_torch(), torch.no_grad():
        written = rollouts(model)
    with agreeing_with_torch():
        assert len(score(View(model), written, model, 1, 10_000).sampled)
    with agreeing_with_torch():
        train_on(model, written)


def test_a_teacher_with_another_tokenizer_is_charged_for_its_own_tokens():
    student = catalogue.talker()
    teacher = tiny.model(tokenizer=tiny.new_tokenizer(270), num_hidden_layers=3)
    written = rollouts(student)
    with agreeing_with_torch():
        score_chunks(View(teacher), written, student, 1, 10_000)


def test_under_lora_a_trained_token_costs_two_thirds():
    model = tiny.model(hidden_size=128, intermediate_size=256, num_hidden_layers=4)
    written, forward = rollouts(model), Size.of(model)
    Adapter(rank=1).attach(model, 0)
    assert Size.of(model) == forward
    assert Size.of(model, training=True) == Size(2 * forward.trunk, 2 * forward.head)
    # The adapter's own products are left out, and nothing goes back through the first ones.
    with agreeing_with_torch(tolerance=0.03):
        train_on(model, written)


def test_a_token_pays_only_for_the_experts_that_it_visits():
    shape = {"num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 300, **tiny.SHAPE}
    network = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mixtral", **shape), experts_implementation="eager"
    )
    size = Size.of(LanguageModel(network, MODEL.chat))
    with agreeing_with_torch():
        network(torch.arange(20)[None])
        SPENT[FLOPS] += 20 * (size.trunk + size.head)


def test_a_served_model_has_the_size_of_a_loaded_one(tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    save_folder(model.network, model.chat.tokenizer, tmp_path)
    served = without_weights(tmp_path, ChatSettings(), "served", torch.float32)
    assert Size.of(served) == Size.of(model) == Size.of(MODEL)


def test_the_same_replies_cost_the_same_from_a_server():
    prompts, greedy = (
        tiny.inputs([[1, 2, 3], [1, 2, 4, 5]]),
        Sampling(temperature=0, max_new_tokens=5),
    )
    made = []
    local = flops_of(lambda: made.extend(LocalGenerator(MODEL).generate(prompts, greedy, 0)))
    replies = {prompt.ids: one.tokens for prompt, one in zip(prompts, made, strict=True)}

    def generate(ids, images, **_):
        content = [{"token_id": token, "logprob": -1.0} for token in replies[ids]]
        return {"choices": [{"logprobs": {"content": content}}]}

    server = SimpleNamespace(generate=generate, awake=nullcontext, hold_own_model=lambda: None)
    served = ServedGenerator(server, MODEL.chat, MODEL.max_length, Size.of(MODEL))
    assert flops_of(lambda: served.generate(prompts, greedy, 0)) == local > 0


def test_an_episode_reads_each_token_once():
    model, played = catalogue.talker(), []
    spent = flops_of(lambda: played.extend(rollouts(model, catalogue.games()[:1])))
    size, sampled = Size.of(model), sum(len(t.trained_positions) for t in played)
    assert sum(len(t.reply) for t in played) > sampled  # so there were observations
    read = played[0].prompt_length + sum(len(t.reply) - 1 for t in played)
    assert spent == size.trunk * read + size.head * sampled


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=8))
@settings(derandomize=True, deadline=None)
def test_each_distinct_prefix_is_one_token(sequences):
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert distinct_tokens(tiny.inputs(sequences)) == len(prefixes)


@given(st.integers(1, 12), st.integers(1, 300), st.randoms())
@settings(derandomize=True, deadline=None, max_examples=5)
def test_batch_sizes_and_order_do_not_change_the_count(rows, tokens, random):
    sampling, written = SAMPLING.model_copy(update={"batch_rows": rows}), rollouts(MODEL)
    assert flops_of(lambda: rollouts(MODEL, sampling=sampling)) == flops_of(lambda: rollouts(MODEL))

    def learning(trajectories, tokens):
        scored = flops_of(lambda: score(View(MODEL), trajectories, MODEL, 1, tokens))
        return scored, flops_of(lambda: train_on(MODEL, trajectories, tokens))

    scored, trained = learning(written, 10_000)
    assert learning(random.sample(written, len(written)), tokens) == (scored, trained)
    assert trained == 3 * scored


def test_a_view_is_not_charged_for_problems_that_it_does_not_read():
    problems = [replace(p, domain=d) for p, d in zip(tiny.PROBLEMS, "ab", strict=False)]
    written = rollouts(MODEL, problems)
    of_one = flops_of(lambda: score(View(MODEL, domains=frozenset("a")), written, MODEL, 1, 99))
    assert of_one == flops_of(lambda: score(View(MODEL), written[:4], MODEL, 1, 99))
