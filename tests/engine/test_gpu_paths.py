"""The paths that CUDA takes. Without a GPU, their logic runs on stand-ins for CUDA's own parts."""

from contextlib import nullcontext
from functools import partial

import pytest
import tiny
import torch
from catalogue import games, talker
from torch.nn.functional import scaled_dot_product_attention

from reflectory.engine import model as model_module
from reflectory.engine.attempts import roll_out
from reflectory.engine.attention.backends import FusedTreeAttention
from reflectory.engine.chat.encoding import ChatSettings
from reflectory.engine.generation import cuda_graphs
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.placement import place
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.loading.trials import try_fused_attention
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.training.losses.policy_gradient import likelihood

REQUESTS = [Request(problem) for problem in tiny.PROBLEMS[:4] for _ in range(3)]
EPISODES = [Request(problem) for problem in games() for _ in range(3)]
SAMPLING = Sampling(max_new_tokens=16, batch_rows=7)


def rollouts(model):
    model.chat.stop_ids += tuple(range(20, 50))  # so that rows end at different times
    return roll_out(LocalGenerator(model), REQUESTS, SAMPLING, seed=0)


def sampled_logprobs(trajectories):
    return torch.tensor([t.sampler_logprobs[p] for t in trajectories for p in t.trained_positions])


def gradient(model, trajectories):
    return tiny.loss_and_gradient([likelihood], tiny.step_for(model), trajectories)[1].cpu()


def reference_kernel(query, key, value, queries, keys, most_queries, most_keys, **options):
    """FlashAttention's variable-length call: each run of queries ends where its keys end."""
    assert (queries.diff().max(), keys.diff().max()) == (most_queries, most_keys)
    (left, right), outputs = options.pop("window_size"), []
    runs = query.split(queries.diff().tolist())
    paths = (tensor.split(keys.diff().tolist()) for tensor in (key, value))
    for q, k, v in zip(runs, *paths, strict=True):
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        visible = (age >= -right) & ((age <= left) | (left < 0))
        heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
        outputs.append(
            scaled_dot_product_attention(*heads_first, visible, enable_gqa=True, **options)
        )
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("architecture", tiny.SHARING)
def test_attending_by_paths_equals_attending_by_masks(architecture, monkeypatch):
    monkeypatch.setattr(
        model_module, "FusedTreeAttention", partial(FusedTreeAttention, kernel=reference_kernel)
    )
    plain, fused = tiny.model(architecture), tiny.model(architecture)
    fused.fuses_attention = True
    expected = rollouts(plain)
    tiny.assert_close(sampled_logprobs(rollouts(fused)), sampled_logprobs(expected))
    tiny.assert_close(gradient(fused, expected), gradient(plain, expected), 1e-3)


@pytest.mark.parametrize("has_flag", [False, True], ids=["torch 2.11", "torch 2.13"])
def test_grouped_heads_are_asked_for_only_where_torch_has_the_flag(has_flag, monkeypatch):
    def older(*tensors, scale=None, window_size=(-1, -1)):
        return reference_kernel(*tensors, scale=scale, window_size=window_size)

    def newer(*tensors, scale=None, window_size=(-1, -1), enable_gqa=False):
        assert enable_gqa
        return older(*tensors, scale=scale, window_size=window_size)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", newer if has_flag else older)
    plain, fused = tiny.model(), tiny.model()
    fused.fuses_attention = True
    tiny.assert_close(sampled_logprobs(rollouts(fused)), sampled_logprobs(rollouts(plain)))


def test_a_dropped_shortcut_says_why(capsys):
    model = tiny.model()
    model.device, model.dtype = PretendGpu("cpu"), torch.bfloat16
    model.autocast = nullcontext
    try_fused_attention(model)  # torch has no such kernel for a CPU
    assert not model.fuses_attention
    said = capsys.readouterr().err
    assert "without fused attention" in said and "_flash_attention_forward" in said


class PretendGpu(str):
    """Our code reads its `type`. Torch reads its text, and so keeps the tensors on the CPU."""

    type = "cuda"


@pytest.mark.parametrize("architecture", tiny.SHARING)
@pytest.mark.parametrize("requests", [REQUESTS, EPISODES], ids=["replies", "episodes"])
def test_decoding_on_cuda_replays_steps_and_samples_the_same(architecture, requests, monkeypatch):
    expected, model = (
        roll_out(LocalGenerator(talker(architecture)), requests, SAMPLING, 0),
        talker(architecture),
    )
    recorded, entered = [], []

    def record(step):
        decoder = step.func.__self__
        capacity = decoder.cache.capacity
        step()  # as a real recording does, before the first replay
        recorded.append(decoder)

        def replay():
            assert not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            assert decoder.cache.capacity == capacity  # a graph would read the cache's old place
            return step()

        return replay

    model.device = PretendGpu("cpu")
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(entered.append(device)))
    monkeypatch.setattr(cuda_graphs, "GraphRecorder", lambda _: record)
    found = roll_out(LocalGenerator(model), requests, SAMPLING, 0)
    assert [t.tokens for t in found] == [t.tokens for t in expected]
    tiny.assert_close(sampled_logprobs(found), sampled_logprobs(expected))
    assert entered == [model.device]
    assert 1 < len(recorded) <= 6  # 7, 4 and 1 rows, over a span or two
    assert not recorded[0].steps  # or they would keep the cache alive


def on_gpu(architecture, dtype=torch.float32, seed=0):
    network = tiny.network(architecture, seed)
    return wrap(
        network, tiny.shared_tokenizer(), ChatSettings(), "gpu", dtype, torch.device("cuda")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", tiny.SHARING)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)])
def test_cuda_graphs_and_fused_attention_agree_with_the_cpu(architecture, dtype, tolerance, capsys):
    model, reference = on_gpu(architecture, dtype), tiny.model(architecture)
    assert model.fuses_attention == (dtype == torch.bfloat16)
    trajectories = rollouts(model)
    assert "cannot be recorded" not in capsys.readouterr().err
    expected = score(View(reference), trajectories, reference, 1.0, 512).sampled
    tiny.assert_close(sampled_logprobs(trajectories), expected, tolerance)
    tiny.assert_close(gradient(model, trajectories), gradient(reference, trajectories), tolerance)


@pytest.mark.gpu
def test_a_model_that_reads_a_value_back_decodes_without_graphs():
    model, stream = on_gpu("llama"), torch.cuda.current_stream()
    model.network.lm_head.register_forward_hook(lambda *call: call[2].sum().item() and None)
    found = rollouts(model)
    assert not model.can_use_cuda_graphs and torch.cuda.current_stream() == stream
    tiny.assert_close(
        sampled_logprobs(found), score(View(model), found, model, 1.0, 512).sampled.cpu(), 2e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["own_gpu", "cpu", "offload"])
def test_a_view_scores_alike_wherever_it_lives(placement, monkeypatch):
    monkeypatch.setenv("REFLECTORY_DEVICE", "cuda:0")
    student, teacher = on_gpu("llama"), on_gpu("llama", seed=1)
    trajectories = rollouts(student)
    expected = score(View(teacher), trajectories, student, 1.0, 512).sampled
    found = score(View(place(teacher, placement)), trajectories, student, 1.0, 512).sampled
    assert found.device == expected.device
    tiny.assert_close(found, expected, 2e-3)
