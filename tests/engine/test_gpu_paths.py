"""The paths that CUDA takes, against the CPU.

A test that takes `gpu` runs on the stand-in device, and again on a real GPU if there is one.
With REFLECTORY_STAND_IN=1, the stand-in also takes the real one's place.
"""

import os
import subprocess
import sys
import warnings
import weakref
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import decoding_cases as cases
import pytest
import tiny
import torch
import transformers
from decoding_cases import PROMPTS, SAMPLING
from stand_in_device import GPU, MORE_THAN_FITS, flash_on_cpu, standing_in
from torch import bfloat16, float32
from torch.nn.attention import varlen

from reflectory.engine.attempts import roll_out
from reflectory.engine.attention.backends import AttentionOptions
from reflectory.engine.generation import cuda_graphs, flash_cache, static_decoder
from reflectory.engine.generation.cuda_graphs import recorder_for
from reflectory.engine.generation.generator import Sampling, TurnHandler
from reflectory.engine.generation.sampler import LocalGenerator, decoding
from reflectory.engine.generation.slot_cache import SlotCache
from reflectory.engine.generation.variants import Steer, Wave
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.placement import place
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.training.losses.policy_gradient import likelihood

REQUESTS = [Request(problem) for problem in tiny.PROBLEMS[:4] for _ in range(3)]
TOLERANCES = {float32: 2e-3, bfloat16: 0.1}
PRECISIONS = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


def rollouts(model):
    return roll_out(LocalGenerator(model), REQUESTS, SAMPLING, seed=0)


def sampled_logprobs(trajectories):
    return torch.tensor([t.sampler_logprobs[p] for t in trajectories for p in t.trained_positions])


def gradient(model, trajectories):
    return tiny.loss_and_gradient([likelihood], tiny.step_for(model), trajectories)[1].cpu()


def endless(kind="qwen3", dtype=bfloat16):
    model = cases.model(kind, GPU, dtype)
    model.chat.stop_ids = ()
    return model


def waits_in(work):
    """By torch's own count."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(0)
    return sum("called a synchronizing" in str(one.message) for one in caught)


def run_out_of_memory():
    torch.empty(MORE_THAN_FITS, device=GPU)


@pytest.mark.gpu
@PRECISIONS
@pytest.mark.parametrize("kind", tiny.SHARING)
def test_graphs_and_fused_attention_agree_with_the_cpu(kind, dtype, capsys):
    model, reference = cases.model(kind, GPU, dtype), cases.model(kind)
    is_fused = dtype == bfloat16 and kind != "gemma2"
    assert (model.fuses_attention, model.decodes_unpadded) == (is_fused,) * 2, capsys.readouterr()
    cases.assert_sampled_from(cases.network(kind), cases.play(model), TOLERANCES[dtype])
    trajectories = rollouts(model)
    assert model.can_use_cuda_graphs, capsys.readouterr()
    expected = gradient(reference, trajectories)
    tiny.assert_close(gradient(model, trajectories), expected, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text", "granitemoehybrid", "lfm2"])
def test_other_families_agree_with_the_cpu(kind, capsys):
    model = cases.model(kind, GPU)
    # Earlier releases give their cache another name, and so decode row by row.
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):
        assert model.shares_prefixes or model.decodes_batched, capsys.readouterr()
    cases.assert_sampled_from(cases.network(kind), cases.play(model), TOLERANCES[float32])


@pytest.mark.parametrize(("kind", "is_fused"), [("gemma3_text", True), ("qwen3", False)])
def test_replayed_steps_sample_what_the_cpu_does(kind, is_fused, stand_in, monkeypatch):
    """The stand-in's kernel takes float32, so this can be exact."""
    monkeypatch.setattr(static_decoder, "STEPS_BEFORE_SHRINKING", 2)
    monkeypatch.setattr(static_decoder, "SHORTEST_MASKED_SPAN", 24)
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 3)
    model = cases.model(kind, GPU)
    model.fuses_attention = model.decodes_unpadded = is_fused
    found = cases.play(model)
    assert [one.tokens for one in found] == [one.tokens for one in cases.play(cases.model(kind))]
    cases.assert_sampled_from(cases.network(kind), found)
    assert stand_in.replays > stand_in.recordings > 1 and len(recorder_for(GPU).graphs) <= 3


@pytest.mark.parametrize("kind", [kind for kind in tiny.SHARING if kind != "gemma2"])
def test_attending_by_paths_equals_attending_by_masks(kind):
    plain, fused = cases.model(kind), cases.model(kind)
    fused.fuses_attention, expected = True, rollouts(plain)
    with flash_on_cpu():
        tiny.assert_close(sampled_logprobs(rollouts(fused)), sampled_logprobs(expected))
        tiny.assert_close(gradient(fused, expected), gradient(plain, expected), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(16, 8, 128), (4, 1, 256), (4, 4, 64)])
def test_long_rows_read_just_their_own_tokens(heads, key_heads, size, window):
    """At real sizes, the kernel divides a row's keys. Past its length, a slot is full of noise."""
    torch.manual_seed(0)
    stored = [torch.randn(4, key_heads, 4096, size).bfloat16() for _ in range(2)]
    steps = [
        [torch.randn(1, n, tokens, size).bfloat16() for n in (heads, key_heads, key_heads)]
        for tokens in (3, 9)
    ]

    def outputs(cache, dtype):
        options, there = AttentionOptions(0.2, window), {"device": cache.device, "dtype": dtype}
        cache.layers[None] = [cache.zeros(key_heads, size, dtype).copy_(part) for part in stored]
        cache.begin_step(torch.tensor([4095, 0, 1500], device=cache.device), 4096)
        backends = cache, cache.continuing([1, 3], [1, 2000], [2, 7])
        pairs = zip(backends, steps, strict=True)
        return [b.attend(None, *(t.to(**there) for t in step), options).cpu() for b, step in pairs]

    found = outputs(flash_cache.FlashSlotCache(4, GPU, 4096), bfloat16)
    expected = outputs(SlotCache(4, torch.device("cpu"), 4096), float32)
    for pair in zip(found, expected, strict=True):
        tiny.assert_close(*pair, 0.02)


def test_fused_attention_works_where_torch_has_no_flag_for_grouped_heads(stand_in, monkeypatch):
    own = varlen.varlen_attn
    flag = {"enable_gqa": True} if "enable_gqa" in own.__kwdefaults__ else {}

    def as_in_torch_2_11(*tensors, return_aux=None, scale=None, window_size=(-1, -1)):
        return own(*tensors, scale=scale, window_size=window_size, **flag)

    monkeypatch.setattr(varlen, "varlen_attn", as_in_torch_2_11)
    assert cases.model("qwen3", GPU, bfloat16).fuses_attention


def test_a_dropped_shortcut_says_why(stand_in, monkeypatch, capsys):
    assert not cases.model("gemma2", GPU, bfloat16).fuses_attention
    assert "without fused attention, and so more slowly" in (said := capsys.readouterr().err)
    assert "no softcap" in said

    kernel = torch.ops.aten._flash_attention_forward

    def ignoring_lengths(*given, seqused_k=None, **named):
        return kernel(*given, **named)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", ignoring_lengths)
    model = cases.model("qwen3", GPU, bfloat16)
    assert model.fuses_attention and not model.decodes_unpadded
    assert "without fused attention in decoding" in capsys.readouterr().err


@PRECISIONS
def test_the_host_waits_once_a_token(gpu, dtype):
    """Also when rows are refilled, and when they read observations."""
    model, steps = cases.model("qwen3", GPU, dtype), []
    hook = Wave(model, [3, 4], 1, 8)
    cases.play(model, hook=hook)  # libraries set themselves up
    hook.adjust = lambda *given: steps.append(1) or Wave.adjust(hook, *given)
    sampling = SAMPLING.model_copy(update={"top_p": 0.9})
    assert waits_in(lambda: cases.play(model, sampling, hook=hook)) == len(steps) > 20


def test_finished_rows_are_refilled(gpu):
    model, rows = cases.model("qwen3", GPU, bfloat16), []
    hook = Wave(model, [3], 0, 8)
    hook.adjust = lambda logits, replies: rows.append(set(replies)) or logits
    tiny.sample(model, PROMPTS, SAMPLING.model_copy(update={"batch_rows": 3}), 0, hook=hook)
    until_last = next(step for step, live in enumerate(rows) if len(PROMPTS) - 1 in live)
    assert {len(live) for live in rows[:until_last]} == {3}
    assert any(old & new and new - old for old, new in pairwise(rows)) and gpu


def test_the_cache_is_no_larger_than_its_rows_can_get(gpu):
    with decoding(endless(), tiny.inputs(PROMPTS), 3, 2000) as decoder:
        decoder.admit(tiny.inputs(PROMPTS[:3]))
        decoder.advance([5, 6, 7])
    assert {part.shape for pair in decoder.cache.layers.values() for part in pair} == {
        (3, 2, 2048, 8)
    }


def test_rows_are_padded_by_less_than_half():
    padded = [static_decoder.rounded_up(rows) for rows in range(1, 257)]
    assert all(rows <= size < 1.5 * rows for rows, size in enumerate(padded, 1))
    assert len(set(padded)) == 16


@pytest.mark.parametrize("adapter", [None, Adapter(rank=2)], ids=["whole", "adapter"])
def test_graphs_that_are_kept_read_new_weights(gpu, adapter):
    model, plain = cases.model("qwen3", GPU, bfloat16), cases.model("qwen3")
    for one in (model, plain) if adapter else ():
        adapter.attach(one, seed=0)
    plain.network.set_attn_implementation("sdpa")
    for seed in range(3):
        torch.manual_seed(seed)
        with torch.no_grad():
            for ours, theirs in zip(*(m.network.parameters() for m in (model, plain)), strict=True):
                if theirs.requires_grad and theirs.ndim > 1:
                    ours.copy_(theirs.normal_(std=0.05 if adapter else 0.2))
        cases.assert_sampled_from(plain.network, tiny.sample(model, PROMPTS, SAMPLING, 0), 0.1)
    assert gpu


def test_later_calls_record_nothing_and_hold_neither_cache_nor_cast_weights(gpu):
    model, prompts, counts = endless(), tiny.inputs(PROMPTS), []
    for _ in range(5):
        with decoding(model, prompts, 8, 4) as decoder:
            decoder.admit(prompts)
            decoder.advance([5] * 8)
            cast = model.layers()[0].mlp.up_proj.forward.keywords["weight"]
            keys, _ = decoder.cache.layers[model.layers()[0].self_attn]
            memory = [weakref.ref(tensor.untyped_storage()) for tensor in (cast, keys)]
        del decoder, cast, keys, _
        assert [one() for one in memory] == [None, None]
        counts.append(len(gpu))
    assert counts[-1] == counts[-2] > 0


def test_a_graph_is_not_replayed_on_tensors_that_have_moved(gpu):
    model, prompts = cases.model("qwen3", GPU, bfloat16), tiny.inputs(PROMPTS)
    tiny.sample(model, PROMPTS, SAMPLING, 0)
    with decoding(cases.model("qwen3", GPU, bfloat16, seed=1), prompts, 5, 14) as other:
        other.admit(prompts[:5])
        other.advance([5] * 5)  # its cache and its cast weights lie where the model's did
        found = tiny.sample(model, PROMPTS, SAMPLING, 0)
    cases.assert_sampled_from(cases.network("qwen3"), found, 0.1)


def test_steering_reaches_a_model_that_has_graphs(gpu):
    def steered(model):
        tiny.sample(model, PROMPTS[:3], SAMPLING, 0)
        hook = Steer(model, torch.linspace(-2, 2, 32).tolist(), 1, [*"aeinost"])
        greedy = Sampling(max_new_tokens=8, temperature=0)
        return [
            p for one in tiny.sample(model, PROMPTS, greedy, 0, hook=hook) for p in one.logprobs
        ]

    tiny.assert_close(steered(cases.model("llama", GPU)), steered(cases.model("llama")), 2e-3)


def test_a_model_that_reads_a_value_back_decodes_without_graphs(gpu, capsys):
    model = cases.model("llama", GPU)
    model.network.model.norm.register_forward_hook(lambda *call: call[2].sum().item() and None)
    cases.assert_sampled_from(cases.network("llama"), cases.play(model), 2e-3)
    assert not model.can_use_cuda_graphs and not gpu
    assert "without CUDA graphs, and so more slowly: its layers wait" in capsys.readouterr().err


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("in_driver", [False, True])
def test_running_out_of_memory_while_recording_keeps_graphs_on(gpu, failures, in_driver, capsys):
    """After one failure, cached memory is given back. After two, the batch shrinks."""
    model, left = cases.model("qwen3", GPU, bfloat16), [*range(failures)]

    def fail(*_):
        if torch.cuda.is_current_stream_capturing() and left:
            left.pop()
            if in_driver:
                raise RuntimeError("CUDA error: out of memory")
            run_out_of_memory()

    model.network.model.norm.register_forward_hook(fail)
    cases.assert_sampled_from(cases.network("qwen3"), cases.play(model), 0.1)
    assert model.can_use_cuda_graphs and gpu and not left
    assert ("goes on with 2" in capsys.readouterr().err) == (failures == 2)


@pytest.mark.slow
def test_replies_that_go_on_after_running_out_of_memory_need_no_larger_cache(gpu):
    model, capacities = endless(dtype=float32), []

    def fail(logits, replies):
        if len(replies) > 1 and len(replies[0]) == 60:
            run_out_of_memory()
        return logits

    def watch(_, __, named):
        capacities.append(getattr(named["attention_backend"], "capacity", 0))

    model.network.model.register_forward_pre_hook(watch, with_kwargs=True)
    hook, handler = Wave(model, [3], 0, 8), TurnHandler(lambda *_: (), room=1)
    hook.adjust = fail
    sampling = Sampling(max_new_tokens=100)
    found = tiny.sample(model, PROMPTS[:2], sampling, 0, hook=hook, turn_handler=handler)
    cases.assert_sampled_from(cases.network("qwen3"), found, 2e-3, PROMPTS[:2])
    assert model.most_decoding_tokens and max(capacities) == 128


def test_a_diverged_model_is_reported_and_the_device_stays_usable(gpu):
    model = cases.model("llama", GPU)
    model.network.lm_head.weight.data[7] *= torch.nan
    for options in ({}, {"top_p": 0.5}, {"temperature": 0}):
        with pytest.raises(ReflectoryError, match="not finite"):
            tiny.sample(model, PROMPTS, Sampling(**options), 0)
    assert torch.ones(2, device=GPU).sum().item() == 2


def test_hidden_states_are_kept_in_the_precision_of_computing(gpu):
    hidden = cases.model("qwen3", GPU, bfloat16).hidden_states(tiny.inputs(PROMPTS[:1]), [[0, 5]])
    assert hidden.dtype == bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["own_gpu", "cpu", "offload"])
def test_a_view_scores_alike_wherever_it_lives(placement, monkeypatch):
    if placement == "own_gpu" and not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # the stand-in
    monkeypatch.setenv("REFLECTORY_DEVICE", str(GPU))
    student, teacher = cases.model("llama", GPU), cases.model("llama", GPU, seed=1)
    trajectories = rollouts(student)
    expected = score(View(teacher), trajectories, student, 1.0, 512).sampled
    found = score(View(place(teacher, placement)), trajectories, student, 1.0, 512).sampled
    assert found.device == expected.device
    tiny.assert_close(found, expected, 2e-3)


def decode_after_an_aborted_capture():
    def read_back(*call):
        if torch.cuda.is_current_stream_capturing():  # so that the rehearsal finds nothing
            call[2].sum().item()

    model, stream = cases.model("llama", GPU), torch.cuda.current_stream()
    model.network.model.norm.register_forward_hook(read_back)
    cases.assert_sampled_from(cases.network("llama"), cases.play(model), 2e-3)
    assert not model.can_use_cuda_graphs and torch.cuda.current_stream() == stream


def test_an_aborted_capture_falls_back_on_the_stand_in(stand_in, capsys):
    decode_after_an_aborted_capture()
    assert "recording one failed (CUDA error: item is not permitted" in capsys.readouterr().err


@pytest.mark.gpu
def test_an_aborted_capture_falls_back():
    """In a process of its own, since it can leave torch's allocator broken."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, __file__],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "recording one failed" in done.stderr, done.stderr


if __name__ == "__main__":
    with standing_in() if os.environ.get("REFLECTORY_STAND_IN") == "1" else nullcontext():
        decode_after_an_aborted_capture()
