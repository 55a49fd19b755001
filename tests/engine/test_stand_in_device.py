"""Whole training runs on the stand-in for a CUDA device, and the stand-in itself."""

from functools import partial

import catalogue
import pytest
import tiny
import torch
from stand_in_device import GPU

QUICK = ["grpo", "opd", "relay_opd"]


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    """Problems and the folder of what was mined from them, by whether they are episodes."""
    found = {}
    for are_episodes, problems in enumerate((catalogue.questions(), catalogue.games())):
        catalogue.resources_for(problems, folder := tmp_path_factory.mktemp("mined"))
        found[are_episodes] = problems, folder
    return found


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda there, here: there + here, "same device"),
        (lambda there, here: here[there.long()], "same device"),
        (lambda there, _: there.numpy(), "numpy"),
        (lambda there, _: there.bernoulli(generator=torch.Generator()), "generator"),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake, complaint, stand_in):
    with pytest.raises((RuntimeError, TypeError), match=complaint):
        mistake(torch.ones(2, device=GPU), torch.ones(2))


def test_its_graphs_read_addresses_and_keep_no_tensor_alive(stand_in):
    graph, given = torch.cuda.CUDAGraph(), torch.ones(777, device=GPU)
    graph.capture_begin()
    doubled = 2 * given
    graph.capture_end()
    address = given.data_ptr()
    del given
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()
    other = torch.full([777], 5.0, device=GPU)
    assert other.data_ptr() == address
    graph.replay()
    assert doubled[0].item() == 10 and stand_in.waits.total() == 1


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in catalogue.SETTINGS],
)
def test_a_method_trains_in_bf16(name, material, stand_in, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tiny, "wrap", partial(tiny.wrap, dtype=torch.bfloat16))
    method = catalogue.method(name)
    problems, mined = material[method.plays_episodes]
    roles = "teacher", "teacher_before", "other"
    models = {role: catalogue.talker(seed=seed) for seed, role in enumerate(roles, 1)}
    resources = tiny.InMemory(**models, **{folder.name: folder for folder in mined.iterdir()})
    phases = method.phases(catalogue.TRAINING.model_copy(update={"steps": 3}))
    trainer = catalogue.trainer(phases, problems, resources, tmp_path)
    before = catalogue.weights(trainer.policy).detach().cpu()
    trainer.run()
    after = catalogue.weights(trainer.policy).detach().cpu()
    assert trainer.policy.device == GPU and trainer.policy.decodes_unpadded
    assert after.isfinite().all() and not after.equal(before)
    assert "more slowly" not in capsys.readouterr().err
