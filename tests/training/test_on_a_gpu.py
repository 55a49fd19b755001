"""Whole training runs on CUDA. A test that takes `gpu` also runs on the stand-in device."""

from functools import partial

import catalogue
import pytest
import seeing
import tiny
import torch
from stand_in_device import GPU

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import load_network, save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import View, score
from reflectory.engine.trajectory import Request
from reflectory.tasks.problems import Problem
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.settings import Checkpointing, Compute
from reflectory.training.trainer import Trainer, train_and_save

QUICK = ["grpo", "opd", "relay_opd"]
TRAINING = catalogue.TRAINING.model_copy(update={"steps": 3})


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    """Problems and the folder of what was mined from them, by whether they are episodes."""
    found = {}
    for are_episodes, problems in enumerate((catalogue.questions(), catalogue.games())):
        catalogue.resources_for(problems, folder := tmp_path_factory.mktemp("mined"))
        found[are_episodes] = problems, folder
    return found


def kill_after_two_steps(history):
    if len(history) > 2:
        raise InterruptedError


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in catalogue.SETTINGS],
)
def test_a_method_trains_in_bf16_and_resumes(name, material, gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tiny, "wrap", partial(tiny.wrap, dtype=torch.bfloat16))
    method = catalogue.method(name)
    problems, mined = material[method.plays_episodes]
    roles = "teacher", "teacher_before", "other"
    models = {role: catalogue.talker(seed=seed) for seed, role in enumerate(roles, 1)}
    resources = tiny.InMemory(**models, **{folder.name: folder for folder in mined.iterdir()})
    trainer = partial(catalogue.trainer, method.phases(TRAINING), problems, resources, tmp_path)
    with pytest.raises(InterruptedError):
        trainer(on_step=kill_after_two_steps).run()
    policy = (resumed := trainer()).policy
    before = catalogue.weights(policy).detach().cpu()
    assert resumed.run().resumed_from == 2
    after = catalogue.weights(policy).detach().cpu()
    assert policy.device == GPU and policy.decodes_unpadded
    assert after.isfinite().all() and not after.equal(before)
    assert "more slowly" not in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_images_are_read_as_on_the_cpu(family, precision, tolerance, monkeypatch):
    def load(device, precision):
        monkeypatch.setenv("REFLECTORY_DEVICE", device)
        folders = {family: seeing.folder(family)}
        return Resources(folders, ChatSettings(), precision).trainable(family)

    if family == "gemma3" and not torch.cuda.is_available():
        pytest.skip("the stand-in device cannot follow its masks through vmap")
    reference, model = load("cpu", "fp32"), load(str(GPU), precision)
    requests = [Request(Problem(f"{seeing.image(seed)}What is it?")) for seed in (1, 2, 1)]
    made = generate(LocalGenerator(model), requests, Sampling(max_new_tokens=6), seed=0)
    sampled = [t.sampler_logprobs[p] for t in made for p in t.trained_positions]
    tiny.assert_close(sampled, score(View(reference), made, reference, 1.0, 512).sampled, tolerance)
    found, expected = (
        tiny.loss_and_gradient([likelihood], tiny.step_for(one), made)[1].cpu()
        for one in (model, reference)
    )
    tiny.assert_close(found, expected, tolerance)
    assert model.vision.is_like_text == (family == "idefics3")


@pytest.fixture
def one_nccl_process(monkeypatch):
    """NCCL refuses two processes on one GPU."""
    if not torch.cuda.is_available():
        pytest.skip("the stand-in device has no NCCL")
    monkeypatch.setenv("REFLECTORY_DEVICE", str(GPU))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", [None, Adapter(rank=2)], ids=["whole", "adapter"])
@pytest.mark.parametrize(
    "compute",
    [
        Compute(activation_checkpointing=True),
        Compute(frozen_views="offload"),
        Compute.model_construct(strategy="fsdp2"),
    ],
    ids=["recomputing", "offloading", "sharding"],
)
def test_saving_memory_leaves_the_result_as_it_is(compute, adapter, one_nccl_process, tmp_path):
    folders = {role: tmp_path / role for role in ("start", "teacher")}
    for seed, folder in enumerate(folders.values()):
        save_folder(tiny.network(seed=seed), tiny.shared_tokenizer(), folder)

    def weights_in(folder):
        network = load_network(folder, torch.float32)
        return torch.nn.utils.parameters_to_vector(network.parameters()).detach()

    def change(compute, out):
        resources = Resources(folders, ChatSettings(), "bf16")
        resources.placement = compute.frozen_views
        policy = resources.trainable("start")
        if adapter:
            adapter.attach(policy, seed=0)
        phases = catalogue.method("opd").phases(TRAINING.model_copy(update={"learning_rate": 1e-4}))
        kept = Checkpoints(out.with_suffix(".steps")), Checkpointing(every_steps=1)
        trainer = Trainer(policy, phases, tiny.PROBLEMS, resources, 0, *kept, compute=compute)
        train_and_save(trainer, out, True)
        return weights_in(out) - weights_in(folders["start"])

    found, expected = change(compute, tmp_path / "found"), change(Compute(), tmp_path / "usual")
    assert torch.cosine_similarity(found, expected, 0) > 0.9
