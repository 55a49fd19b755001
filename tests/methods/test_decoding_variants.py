import pytest
import tiny
import torch

from reflectory.engine.attempts import roll_out
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.generation.variants import Steer, StopEarly, Wave, triangle, variant_beside
from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation, read_responses
from reflectory.evaluation.reflections import summarise_reflections
from reflectory.methods.base import find_method
from reflectory.methods.baselines.sft import Sft
from reflectory.mining import steering
from reflectory.mining.traces import Trace
from reflectory.storage import read_json, write_json
from reflectory.tasks.synthetic.chains import Chains
from reflectory.tasks.synthetic.rethinking_corpus import RethinkingCorpus
from reflectory.training.checkpoints import Checkpoints
from reflectory.training.settings import Training
from reflectory.training.trainer import Trainer

CORPUS = RethinkingCorpus(task="rethinking", habit=0.5, rethinks=0.6)
PROBLEMS = Chains(shortest=6, answers="last").generate(40, 0, for_test=True)
ROOM = {"max_new_tokens": 40, "temperature": 1}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It has learnt the form of a reply, and not the sums."""
    model = tiny.model(tokenizer=word_tokenizer(CORPUS.words), initializer_range=0.06)
    phases = Sft().phases(Training(steps=150, prompts_per_step=16, learning_rate=1e-2))
    kept = Checkpoints(tmp_path_factory.mktemp("steps"))
    Trainer(model, phases, CORPUS.examples(2400, 0), tiny.InMemory(), 0, kept).run()
    return model


@pytest.fixture(scope="module")
def mined(thinker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mined")
    resources = tiny.InMemory(model=thinker, traces=folder / "traces", vector=folder / "vector")
    Trace(model="model", sampling=Sampling(**ROOM)).run(PROBLEMS, resources, folder / "traces")
    miner = steering.Steering(kind="steering", traces="traces", model="model", step_ends=["."])
    miner.run(resources, folder / "vector")
    return miner, resources


@pytest.fixture
def replies(thinker, mined, tmp_path):
    def under(name=None, **settings):
        if name:
            find_method(name)(**settings).write_decoding_assets(
                tmp_path, thinker, PROBLEMS, mined[1]
            )
        variant = variant_beside(tmp_path) if name else None
        Evaluation(**ROOM).run(
            LocalGenerator(thinker), {"test": PROBLEMS}, tmp_path, variant=variant
        )
        return read_responses(tmp_path)["test"]

    return under


def rethinks(attempts):
    return sum("Wait" in attempt.response for attempt in attempts)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cyclic_reflex", {"amplitude": 0}),
        ("seal", {"steering": "vector", "strength": 0}),
        ("mid_steer", {"steering": "vector", "strength": 0}),
        ("early_stop", {"max_candidates": 99}),
    ],
)
def test_a_variant_that_is_turned_off_changes_nothing(name, settings, replies):
    assert replies(name, **settings) == replies()


def test_the_wave_moves_only_its_words_and_only_while_thinking(thinker):
    assert [triangle(t, 5, 1200) for t in (0, 300, 600, 900, 1200)] == [0, 5, 0, -5, 0]
    written = {0: thinker.chat.encode("<think> 1"), 7: thinker.chat.encode("<think> </think>")}
    expected = torch.zeros(2, 9)
    expected[0, [3, 4]] = 5
    assert torch.equal(Wave(thinker, [3, 4], 5, 8).adjust(torch.zeros(2, 9), written), expected)


def test_the_wave_decides_whether_a_model_thinks_again(replies):
    fewer, more = (replies("cyclic_reflex", period=40, amplitude=a) for a in (-5, 5))
    assert rethinks(fewer) < rethinks(replies()) < rethinks(more)
    with pytest.raises(ReflectoryError, match="is one token"):
        replies("cyclic_reflex", words=["hmm"])


def test_reasoning_never_shrinks_as_the_budget_grows(replies):
    runs = [
        replies("early_stop", max_candidates=1),
        replies("early_stop", max_candidates=2),
        replies(),
    ]
    for attempts in zip(*runs, strict=True):
        first, second, whole = (a.response.partition(" </think>")[0] for a in attempts)
        assert whole.startswith(second) and second.startswith(first)
    assert max(len(attempt.candidates) for attempt in runs[0]) == 1
    assert (
        summarise_reflections(runs[0])["goes_on"] == 0 < summarise_reflections(runs[2])["goes_on"]
    )
    assert sum("</think> Answer:" in attempt.response for attempt in runs[0]) > 30


def test_without_a_thinking_block_the_reply_ends_but_not_at_a_decimal_point():
    model = tiny.model()
    said = model.chat.encode("The answer is 3.")

    def next_token(likeliest):
        logits = torch.zeros(1, model.chat.vocabulary_size)
        logits[0, model.chat.encode(likeliest)[0]] = 1
        return int(StopEarly(model, 1).adjust(logits, {0: said}).argmax())

    assert next_token(" Wait") == model.chat.stop_ids[0]
    assert model.chat.decode([next_token("5")]) == "5"


@pytest.mark.parametrize("gauge", [torch.zeros(0), torch.linspace(0.2, -0.1, 32)])
@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_steering_equals_a_hook_on_plain_transformers(architecture, gauge):
    model, plain = tiny.model(architecture), tiny.network(architecture)
    prompts = [model.chat.prompt(problem.question, 999) for problem in tiny.PROBLEMS[:5]]
    shift, ends = torch.linspace(-2, 2, 32), [*"aeinost"]
    sampling, steer = (
        Sampling(max_new_tokens=16, batch_rows=3),
        Steer(model, shift.tolist(), 1, ends, gauge.tolist(), 0.5),
    )
    steered = 0
    for prompt, made in zip(
        prompts, tiny.sample(model, prompts, sampling, 0, hook=steer), strict=True
    ):
        at = [False] * len(prompt) + [
            any(e in model.chat.decode([t]) for e in ends) for t in made.tokens
        ]
        added, steered = torch.tensor(at)[:, None] * shift, steered + sum(at)

        def hook(_, __, state, added=added):
            return state + added * ((state @ gauge + 0.5)[..., None] if len(gauge) else 1)

        with plain.model.layers[0].register_forward_hook(hook):
            expected = tiny.plain_logprobs(plain, prompt + made.tokens)[len(prompt) - 1 : -1]
        tiny.assert_close(made.logprobs, expected[range(len(made.tokens)), made.tokens])
    assert steered


@pytest.mark.parametrize("mixing", [[[1.0, 0], [0, 1]], [[3.0, 1], [-0.5, 0.2]]])
def test_mid_steer_takes_the_source_to_the_target_and_leaves_the_target(mixing, tmp_path):
    """With a mean of 0 and a unit covariance, and in any other coordinates."""

    def placed(*points):
        return torch.nn.functional.pad(torch.tensor(points) @ torch.tensor(mixing), (0, 30)) + 2

    source, target = placed([1.0, 0], [0, 1])
    mean, gauge = steering.gauge_of(source, placed([1.0, 1], [1, -1], [-1, 1], [-1, -1]))
    found = {"vector": target - source, "mean": mean, "gauge": gauge}
    where = {"layer": 1, "step_ends": ["."]}
    write_json(tmp_path / steering.STEERING, where | {k: v.tolist() for k, v in found.items()})
    model, method = tiny.model(), find_method("mid_steer")(steering="mined")
    method.write_decoding_assets(tmp_path, model, [], tiny.InMemory(mined=tmp_path))
    steer = variant_beside(tmp_path)(model)
    for state in (source, target):
        scale = state @ torch.tensor(steer.gauge) + steer.offset
        tiny.assert_close(state + scale * torch.tensor(steer.shift), target)

    write_json(tmp_path / steering.STEERING, where | {"vector": found["vector"].tolist()})
    with pytest.raises(ReflectoryError, match="Mine it again"):
        method.write_decoding_assets(tmp_path, model, [], tiny.InMemory(mined=tmp_path))


def test_a_planted_offset_between_kinds_of_thought_is_recovered(
    thinker, mined, tmp_path, monkeypatch
):
    offset, [wait] = torch.arange(32.0), thinker.chat.encode("Wait")

    def planted(model, trace, layer):
        return 3 + torch.tensor([t != wait for t in (*trace.tokens[1:], 0)])[:, None] * offset

    monkeypatch.setattr(steering, "hidden_states", planted)
    counts = mined[0].run(mined[1], tmp_path)
    assert counts["reflection"] > 10 < counts["execution"]
    found = read_json(tmp_path / steering.STEERING)
    tiny.assert_close(found["vector"], offset)
    assert torch.tensor(found["gauge"]) @ (3 - torch.tensor(found["mean"])) == pytest.approx(
        1, 1e-3
    )


def test_thoughts_are_labelled_with_reflection_first_and_both_kinds_are_needed(mined, tmp_path):
    miner, resources = mined
    thoughts = "Wait, no.", "Alternatively, verify it.", " alternatively, add.", "I wait 3 days."
    assert [*map(miner.label, thoughts)] == ["reflection", "reflection", "transition", "execution"]
    with pytest.raises(ReflectoryError, match="needs both kinds"):
        miner.model_copy(update={"reflection": ()}).run(resources, tmp_path)
    with pytest.raises(ReflectoryError, match="2 layers that can be read, not 3"):
        miner.model_copy(update={"layer": 3}).run(resources, tmp_path)


def test_a_variant_refuses_episodes(thinker):
    game = Request(tiny.Problem("Go.", environment="{}"))
    with pytest.raises(ReflectoryError, match="cannot play episodes"):
        roll_out(LocalGenerator(thinker), [game], Sampling(), 0, hook=StopEarly(thinker, 1))
