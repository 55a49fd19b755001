"""Adapters, bfloat16, recomputing, offloading and the bounds on memory."""

import weakref

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.lora import Adapter
from reflectory.engine.loading.pretrained import load_network, save_folder, wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.scorer import View, score
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.training.batch import Batch
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.learner import Learner
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Phase
from reflectory.training.settings import Checkpointing, Compute, Training
from reflectory.training.step import accumulate_gradients
from reflectory.training.trainer import Trainer, train_and_save

TRAINING = Training(steps=3, prompts_per_step=3, learning_rate=1e-2, max_new_tokens=6)
TOKENS = range(5, 25)


@pytest.fixture
def folders(tmp_path):
    named = {"start": tmp_path / "start", "pair": tmp_path / "pair"}
    for seed, folder in enumerate(named.values()):
        network = tiny.network(seed=seed, tie_word_embeddings=True)
        save_folder(network, tiny.shared_tokenizer(), folder)
    return named | {"pair.before": named["start"]}


def trainer(folders, phases, name="run", adapter=None, precision="fp32", **options):
    resources = Resources(folders, ChatSettings(), precision)
    policy = resources.trainable("start")
    if adapter:
        adapter.attach(policy, seed=0)
    checkpoints = Checkpoints(folders["start"].with_name(name))
    every_step = Checkpointing(every_steps=1)
    return Trainer(policy, phases, tiny.PROBLEMS, resources, 0, checkpoints, every_step, **options)


def logprobs(network):
    return tiny.plain_logprobs(network, TOKENS)


def own_logprobs(model):
    return (
        model.logits(model.hidden_states(tiny.inputs([TOKENS]), [range(len(TOKENS))]))
        .log_softmax(-1)
        .detach()
    )


def capturing(setups):
    def build(setup):
        setups.append(
            (setup.start, own_logprobs(setup.policy), setup.resources.model("pair.before"))
        )
        return DirectOpd(teacher="pair").objective(setup)

    return Phase("direct_opd", build, TRAINING)


def storages(model):
    return {p.data_ptr() for name, p in model.network.named_parameters() if "lora" not in name}


@pytest.mark.parametrize("adapter", [None, Adapter(rank=2)])
def test_each_phase_is_anchored_to_its_own_start_and_no_model_is_held_twice(adapter, folders):
    setups = []
    trained = trainer(folders, [capturing(setups)] * 2, adapter=adapter)
    trained.run()
    for start, at_the_time, _ in setups:
        tiny.assert_close(own_logprobs(start), at_the_time, 1e-6)
        assert (storages(start) == storages(trained.policy)) == bool(adapter)
    assert setups[0][0] is setups[0][2]
    assert not torch.allclose(setups[0][1], setups[1][1], atol=1e-3)


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_is_saved_for_transformers_or_for_peft(merge, folders, tmp_path):
    trained = trainer(folders, Sft().phases(TRAINING), adapter=Adapter(rank=2))
    train_and_save(trained, out := tmp_path / "out", merge)
    loader = tiny.AutoModelForCausalLM if merge else AutoPeftModelForCausalLM
    expected = own_logprobs(trained.policy)
    tiny.assert_close(logprobs(loader.from_pretrained(out)), expected)
    tiny.assert_close(own_logprobs(trained.resources.frozen(out, "out")), expected)
    assert (out / "model.safetensors").exists() == merge
    assert all(p.requires_grad for p in load_network(out, torch.float32).parameters())
    assert not torch.allclose(
        own_logprobs(trained.resources.trainable("start")), expected, atol=0.1
    )
    assert all("lora" in name for name in torch.load(tmp_path / "run/weights-3.pt"))


def test_a_bf16_run_merges_into_the_unrounded_weights(folders, tmp_path):
    adapter = Adapter(rank=2, modules=["q_proj"])
    train_and_save(
        trainer(folders, Sft().phases(TRAINING), "run", adapter, "bf16"), tmp_path / "out"
    )
    start, merged = (
        tiny.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in (folders["start"], tmp_path / "out")
    )
    changed = {name for name in start if not torch.equal(start[name], merged[name])}
    assert changed == {name for name in start if "q_proj" in name}


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["lm_head"], "the head"),
        (["q_prj"], "do not fit"),
        (["q_proj", "v_prj"], "no module 'v_prj'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_that_does_not_fit_is_refused(modules, message, folders):
    with pytest.raises(ReflectoryError, match=message):
        trainer(folders, [], adapter=Adapter(modules=modules))


@pytest.mark.parametrize(
    "options", [{"adapter": Adapter(rank=2)}, {"precision": "bf16"}], ids=["adapter", "bf16"]
)
def test_resuming_stays_exact(options, folders):
    def stop(history):
        if len(history) == 5:
            raise KeyboardInterrupt

    phases = DirectOpd(teacher="pair").phases(TRAINING) * 2
    with pytest.raises(KeyboardInterrupt):
        trainer(folders, phases, "a", on_step=stop, **options).run()
    resumed, whole = (trainer(folders, phases, name, **options) for name in "ab")
    assert (resumed.run().resumed_from, whole.run().resumed_from) == (4, 0)
    assert torch.equal(own_logprobs(resumed.policy), own_logprobs(whole.policy))


def test_bf16_keeps_steps_that_it_could_not_store(folders):
    small_steps = Training(steps=1, learning_rate=1e-6)
    trained = trainer(folders, Sft().phases(small_steps), precision="bf16")
    weight = trained.policy.network.model.layers[0].mlp.up_proj.weight
    before, dtypes = weight.detach().clone(), set()
    trained.policy.network.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    trained.run()
    assert dtypes == {torch.bfloat16}
    assert (weight != before).float().mean() > 0.95


@pytest.mark.parametrize("architecture", [*tiny.SHARING, *tiny.PLAIN])
def test_bf16_takes_the_same_path_and_stays_close(architecture):
    exact = tiny.model(architecture)
    network, tokenizer = tiny.network(architecture), tiny.shared_tokenizer()
    lowered = wrap(network, tokenizer, ChatSettings(), "bf16", torch.bfloat16)
    assert lowered.shares_prefixes == exact.shares_prefixes
    objective = tiny.objective_of(Opd(teacher="t"), lowered, t=exact)
    trajectories = objective.collect(tiny.step_for(lowered))
    found = [t.sampler_logprobs[p] for t in trajectories for p in t.trained_positions]
    tiny.assert_close(found, score(View(exact), trajectories, exact, 1.0, 512).sampled, 0.05)


def test_offloaded_views_hold_no_layers_and_train_the_same(folders):
    setups = []
    plain, offloading = (
        trainer(folders, [capturing(setups)] * 2, place, compute=Compute(frozen_views=place))
        for place in ("with_policy", "offload")
    )
    plain.run()
    offloading.run()
    assert torch.equal(own_logprobs(plain.policy), own_logprobs(offloading.policy))
    assert [next(start.layers()[0].parameters()).is_meta for start, *_ in setups] == [0, 0, 1, 1]


def is_dense(value):
    """A sparse tensor is made of dense ones, which are counted."""
    return torch.is_tensor(value) and not value.is_sparse


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made within the block held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in filter(is_dense, tree_leaves(args))}
        for tensor in filter(is_dense, tree_leaves(result)):
            if (key := id(storage := tensor.untyped_storage())) not in given | self.live.keys():
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def measured(model, terms, trajectories, checkpointing=False, **training):
    model.network.zero_grad()
    with PeakMemory() as memory:
        batch = Batch(tiny.step_for(model, **training), trajectories)
        accumulate_gradients(Learner(model, checkpointing), [LossBatch.of(batch, terms)])
    return memory.peak, tiny.flat_gradient(model.network.parameters())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_checkpointing_saves_memory_and_changes_no_gradient(architecture):
    model = tiny.model(
        architecture, **{"n_layer" if architecture == "gpt2" else "num_hidden_layers": 8}
    )
    trajectories = tiny.objective_of(Sft(), model).collect(
        tiny.step_for(model, prompts_per_step=12)
    )
    (peak, expected), (less, found) = (
        measured(model, [likelihood], trajectories, checkpointing)
        for checkpointing in (False, True)
    )
    assert less < peak / 2
    tiny.assert_close(found, expected, 1e-6)


def test_memory_does_not_follow_positions_times_a_large_vocabulary():
    tokenizer = tiny.word_tokenizer(["a"], 150_000)
    student, after, before = (tiny.model(seed=seed, tokenizer=tokenizer) for seed in range(3))
    # Four views: the student, its start, and a teacher before and after RL.
    terms = tiny.objective_of(
        DirectOpd(teacher="t", anchor="exact"), student, t=after, t_before=before
    ).terms

    def peak(rows):
        replies = [tiny.wrote(range(9 + row, 65 + row), group=row) for row in range(rows)]
        return measured(student, terms, replies, micro_batch_tokens=64)[0]

    assert peak(6) < 1.1 * peak(2)
