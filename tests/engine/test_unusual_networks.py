"""Families whose weights, logits or positions are unlike Llama's."""

import json

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reflectory.engine.attempts import roll_out
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import load_network, save_folder, save_model, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.loading.sources import ModelSource
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.training.losses.policy_gradient import likelihood

TEXT = {**tiny.SHAPE, "vocab_size": 300, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 0}
HEADS = {**TEXT, "head_dim": 8}
LLAMA4 = {**HEADS, "intermediate_size_mlp": 48, "num_local_experts": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
TOWER = {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
MULTIMODAL = {
    "mistral3": ({**HEADS, "model_type": "mistral"}, {**TOWER, "head_dim": 8}),
    "qwen3_5": (
        {**HEADS, "layer_types": ["linear_attention", "full_attention"]}
        | {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
        | {f"linear_num_{part}_heads": 2 for part in ("key", "value")},
        {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llama4": (LLAMA4, {**TOWER, "vision_output_dim": 16, "projector_input_dim": 16}),
}


def built(kind, dtype=torch.float32, **options):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options))
    return wrap(network, tiny.shared_tokenizer(), ChatSettings(), kind, dtype)


def gradient_of_a_step(model):
    requests = [Request(problem) for problem in tiny.PROBLEMS[:2]]
    made = roll_out(LocalGenerator(model), requests, Sampling(max_new_tokens=3), seed=0)
    return tiny.loss_and_gradient([likelihood], tiny.step_for(model), made)[1]


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rows_do_not_depend_on_their_batch_mates_where_rope_changes_with_length(kind):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    own = {"original_max_position_embeddings": 48, **factors} if kind == "longrope" else {}
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **own}
    model = tiny.model(max_position_embeddings=192 if own else 48, rope_parameters=rope)
    short, longest = [*range(40, 50)], [*range(60, 60 + model.max_length - 8)]
    [alone] = tiny.sample(model, [short], Sampling(max_new_tokens=8), seed=0)
    beside, _ = tiny.sample(model, [short, longest], Sampling(max_new_tokens=8), seed=0)
    tiny.assert_close(beside.logprobs, alone.logprobs)
    with pytest.raises(ReflectoryError, match="does not fit"):
        roll_out(
            LocalGenerator(model), [Request(tiny.PROBLEMS[0])], Sampling(max_new_tokens=47), seed=0
        )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granite", {**TEXT, "logits_scaling": 4.0}),
        ("cohere", {**TEXT, "logit_scale": 0.25}),
        ("hyperclovax", {**TEXT, "logits_scaling": 0.25}),
        ("llama4_text", LLAMA4),
    ],
)
def test_a_view_keeps_hidden_states_rather_than_logits(kind, options):
    model, tokens = built(kind, **options), [*range(40, 50)]
    hidden = model.hidden_states(tiny.inputs([tokens]), [range(10)])
    assert hidden.shape == (10, 32)
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options))
    tiny.assert_close(model.logits(hidden).log_softmax(-1), tiny.plain_logprobs(plain, tokens))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {**HEADS, "num_experts": 4, "moe_intermediate_size": 16}),
        ("gpt_oss", {**HEADS, "num_local_experts": 4}),
        ("llama4_text", LLAMA4),
    ],
)
def test_an_adapter_trains_on_experts_that_are_held_in_bfloat16(kind, options):
    model = built(kind, torch.bfloat16, **options, num_experts_per_tok=2)
    Adapter(rank=2).attach(model, seed=0)
    frozen = ((n, p) for n, p in model.network.named_parameters() if not p.requires_grad)
    experts = [parameter for name, parameter in frozen if ".experts." in name]
    assert {parameter.dtype for parameter in experts} == {torch.bfloat16}
    gradient = gradient_of_a_step(model)
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("adapter", [None, Adapter(rank=2)], ids=["whole", "adapter"])
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_model_that_also_reads_images_trains_and_is_saved_as_it_came(kind, adapter, tmp_path):
    text, vision = MULTIMODAL[kind]
    config = AutoConfig.for_model(kind, text_config=dict(text), vision_config=dict(vision))
    whole, start, out = (
        AutoModelForImageTextToText.from_config(config),
        tmp_path / "a",
        tmp_path / "b",
    )
    save_folder(whole, tiny.shared_tokenizer(), start)
    (start / "preprocessor_config.json").write_text("{}")
    assert ModelSource(folder=str(start)).parameter_count() == whole.num_parameters()

    model = Resources({kind: start}, ChatSettings()).trainable(kind)
    if adapter:
        adapter.attach(model, seed=0)
        assert all("language_model" in name for name in model.adapter.targeted_module_names)
    assert model.has_separate_head and gradient_of_a_step(model).any()
    save_model(model, out)
    assert json.loads((out / "config.json").read_text())["architectures"] == [type(whole).__name__]
    assert (out / "preprocessor_config.json").exists()
    torch.testing.assert_close(load_network(out, torch.float32).state_dict(), whole.state_dict())
