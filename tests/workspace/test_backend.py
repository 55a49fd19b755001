"""What `backend` refuses, and which GPUs it takes. tests/served has the tests with a server."""

from copy import deepcopy

import catalogue
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from workspaces import smoke_params

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading import pretrained
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.resources import Resources
from reflectory.engine.vllm import servers
from reflectory.engine.vllm.installation import executable
from reflectory.engine.vllm.settings import Vllm
from reflectory.errors import ReflectoryError
from reflectory.methods.serving import _may_sample_ahead
from reflectory.training.rollouts import demonstrations
from reflectory.workspace.config.validation import validated_recipe
from reflectory.workspace.scheduling.devices import gpus_wanted

URL = "http://127.0.0.1:8000"
SAMPLED = {"name": "opd", "teacher": "big", "tokens": "sampled"}
SERVED = {"name": "vllm", "scorers": ["big"]}


def params_with(backend, method="grpo", **training):
    params = smoke_params() | {"teachers": {}, "traces": {}, "mined": {}, "backend": backend}
    params["models"]["big"] = params["models"]["tiny"]
    arm = {"start": "tiny", "method": method, "training": {"steps": 1, **training}}
    return params | {"students": {"one": arm}}


@pytest.mark.parametrize(
    ("backend", "method", "training", "cause"),
    [
        ("sglang", "grpo", {}, "backend: it must be `local`, `vllm`"),
        ({"gpus": 2}, "grpo", {}, "a map with `name: vllm`"),
        ({"name": "vllm", "gpu": 2}, "grpo", {}, "unknown key 'gpu'"),
        ({"name": "vllm", "tensor_parallel": 2}, "grpo", {}, "multiples of `tensor_parallel`"),
        ({"name": "vllm", "arguments": ["--host=0.0.0.0"]}, "grpo", {}, "--host cannot be set"),
        ({"name": "vllm", "urls": {"tiny": "localhost:1"}}, "grpo", {}, "an address such as"),
        ({"name": "vllm", "urls": {"tiny": "http://a:b@c"}}, "grpo", {}, "VLLM_API_KEY"),
        ({"name": "vllm", "urls": {"tin": URL}}, "grpo", {}, "no model or teacher named 'tin'"),
        ("vllm", SAMPLED | {"name": "relay_opd"}, {}, "one: relay_opd takes part in decoding"),
        (SERVED, SAMPLED | {"tokens": "full"}, {}, "opd needs more of 'big'"),
        (SERVED, SAMPLED | {"name": "entropy_opd"}, {}, "entropy_opd needs more of 'big'"),
        (SERVED, SAMPLED, {"temperature": 0.7}, "only at temperature 1"),
        (SERVED | {"scorers": ["tiny"]}, "grpo", {}, "it starts from 'tiny'"),
        (SERVED | {"urls": {"tiny": URL, "big": URL}}, SAMPLED, {}, "cannot share a server"),
        ("local", "grpo", {"rollouts_ahead": True}, "needs a server that generates while"),
        ("vllm", "grpo", {"rollouts_ahead": True}, "needs a server that generates while"),
        ({"name": "vllm", "gpus": 1}, "dapo", {"rollouts_ahead": True}, "dapo does not sample"),
    ],
)
def test_what_cannot_work_is_refused_before_it_runs(backend, method, training, cause):
    with pytest.raises(ReflectoryError, match=cause):
        validated_recipe(params_with(backend, method, **training))


def test_a_decoding_variant_is_refused():
    params = params_with("vllm")
    params["students"]["one"] = {"start": "tiny", "method": "early_stop"}
    with pytest.raises(ReflectoryError, match="early_stop takes part in decoding"):
        validated_recipe(params)
    assert validated_recipe(params | {"backend": "local"}).backend is None


def test_a_method_that_passes_the_check_for_rollouts_ahead_samples_plainly(tmp_path):
    problems = catalogue.questions()
    resources, passed = catalogue.resources_for(problems, tmp_path), []
    for name in catalogue.SETTINGS:
        if _may_sample_ahead(method := catalogue.method(name)):
            passed.append(name)
            for phase in method.phases(catalogue.TRAINING):
                built = phase.build(tiny.Setup(catalogue.talker(), problems, resources))
                assert built.source in (None, demonstrations), name
                assert not (built.plan or built.generate), name
    assert {"grpo", "opd", "reflect_rl", "direct_opd", "w2s_opd", "seed"} <= {*passed}


def test_a_missing_installation_names_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("REFLECTORY_VLLM", str(tmp_path))
    with pytest.raises(ReflectoryError, match="reflectory install-vllm"):
        executable()


def test_an_adapter_on_stacked_experts_is_refused_with_the_way_out(tmp_path):
    config = AutoConfig.for_model("qwen3_moe", **tiny.SHAPE, num_experts=8, moe_intermediate_size=8)
    config.vocab_size = len(tokenizer := tiny.shared_tokenizer())

    def serve(**adapter):
        policy = pretrained.wrap(
            AutoModelForCausalLM.from_config(deepcopy(config)), tokenizer, ChatSettings(), "a"
        )
        Adapter(**adapter).attach(policy, 0)
        with servers.Servers(Vllm(), ChatSettings(), torch.float32).training(
            policy, tmp_path, tmp_path / "x"
        ):
            pass

    with pytest.raises(ReflectoryError, match="stacked experts"):
        serve()
    serve(modules=["q_proj", "k_proj", "v_proj", "o_proj"])


def test_the_flow_reserves_gpus_for_the_servers():
    params = params_with(SERVED | {"gpus": 2, "scorer_gpus": 4, "evaluation_gpus": 8}, SAMPLED)
    params["students"]["one"]["compute"] = {"processes": 2}
    stages = "distill@one-0", "probe@one", "evaluate@one-0", "trace@any", "mine@any"
    assert [gpus_wanted(stage, 1, params) for stage in stages] == [8, 5, 8, 8, 1]


@pytest.fixture
def launches(tmp_path, monkeypatch):
    """How the policy's and a scorer's servers would be started, with four GPUs in view."""
    pretrained.save_model(policy := tiny.model(), tmp_path / "model")
    monkeypatch.setattr(servers, "pick_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")

    def of(spares_last_gpus=False, experts=0, **settings):
        policy.config.num_experts_per_tok = experts
        own = servers.Servers(Vllm(**settings), ChatSettings(), torch.bfloat16)
        own.spares_last_gpus = spares_last_gpus
        with own.training(policy, tmp_path / "model", tmp_path / "exchange") as generator:
            scorer = own.scorer("big", tmp_path / "model").scorer
            return generator.server.where, scorer.server.where

    return of


def test_a_server_sleeps_only_on_the_trainers_gpu(launches):
    shared, scorer = launches(scorer_gpus=2)
    assert (shared.gpus, shared.sleeps, scorer.gpus, scorer.sleeps) == (
        ["7"],
        True,
        ["5", "3"],
        False,
    )
    assert {"--enable-sleep-mode", "--gpu-memory-utilization=0.4"} <= {*shared.arguments}
    assert "--tensor-parallel-size=2" in scorer.arguments
    own, scorer = launches(gpus=2)
    assert (own.gpus, own.sleeps, scorer.gpus) == (["5", "3"], False, ["1"])
    assert {"--data-parallel-size=2", "--api-server-count=1"} <= {*own.arguments}
    with pytest.raises(ReflectoryError, match="at least 5 GPUs, and 4 are visible"):
        launches(gpus=3)


def test_a_mixture_of_experts_is_copied_over_gpus_only_on_request(launches):
    assert "--data-parallel-size=1" in launches(experts=2, gpus=2)[0].arguments
    assert "--data-parallel-size=2" in launches(experts=2, gpus=2, tensor_parallel=1)[0].arguments


def test_no_server_takes_the_gpu_of_the_frozen_models(launches):
    assert [launch.gpus for launch in launches(spares_last_gpus=True, gpus=1)] == [["5"], ["3"]]
    with pytest.raises(ReflectoryError, match="at least 5 GPUs, and 4 are visible"):
        launches(spares_last_gpus=True, gpus=2)


@pytest.mark.parametrize(
    ("device", "has_bf16", "given", "chosen"),
    [
        ("cuda", True, None, "bf16"),
        ("cuda", False, None, "fp32"),
        ("cpu", True, None, "fp32"),
        ("cuda", True, "fp32", "fp32"),
    ],
)
def test_bf16_is_chosen_on_a_gpu_that_has_it(device, has_bf16, given, chosen, monkeypatch):
    monkeypatch.setenv("REFLECTORY_DEVICE", device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert Resources({}, ChatSettings(), given).precision == chosen
