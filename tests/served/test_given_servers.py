"""Generating, scoring and training on servers that the user runs."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import catalogue
import pytest
import serving
import tiny
import torch
from safetensors.torch import load_file

import reflectory
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.trajectory import Author, Ending, Request
from reflectory.engine.vllm import client, generation
from reflectory.engine.vllm.server import StaleWeights
from reflectory.errors import ReflectoryError
from reflectory.tasks.environments.sessions import describe
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.problems import Problem

GRPO = {"name": "grpo", "rollouts": 4}
REQUESTS = [Request(problem, n) for n, problem in enumerate(tiny.PROBLEMS[:3]) for _ in range(2)]


def assert_as_transformers(trajectories, model, temperature=1.0):
    for made in trajectories:
        sampled = torch.tensor(made.trained_positions)
        logprobs = tiny.plain_logprobs(
            type(model.network).from_pretrained(model.network.name_or_path),
            made.tokens,
            temperature,
        )
        expected = logprobs[sampled - 1, torch.tensor(made.tokens)[sampled]]
        tiny.assert_close(torch.tensor(made.sampler_logprobs)[sampled], expected, 1e-3)


@pytest.mark.parametrize("name", ["student", "other"])  # the second has to be loaded first
def test_log_probabilities_are_those_of_transformers(name, folders, url):
    resources = serving.resources(folders, urls={name: url})
    sampling = Sampling(max_new_tokens=6, temperature=0.7)
    with resources.generating(name) as generator:
        made, again, other = (generate(generator, REQUESTS, sampling, seed) for seed in (1, 1, 2))
    assert_as_transformers(made, resources.model(name), 0.7)
    replies = [[t.reply for t in side] for side in (made, again, other)]
    assert replies[0] == replies[1] != replies[2] and len(set(replies[0])) == len(made)
    for t in made + other:
        assert (t.ending is Ending.STOPPED) == (t.tokens[-1] in generator.chat.stop_ids)
        assert not {*t.reply[:-1]} & {*generator.chat.stop_ids}
    assert {t.ending for t in made + other} == {Ending.STOPPED, Ending.TRUNCATED}


def test_evaluating_and_tracing_from_python_give_the_local_greedy_replies(folders, url, tmp_path):
    model, rows = str(folders["other"]), [{"question": f"{n} + 1?", "answer": 1} for n in range(4)]
    backend = {"name": "vllm", "urls": {model: url + "/v1"}}
    local, served = (
        reflectory.evaluate(model, rows, max_new_tokens=8, backend=one) for one in (None, backend)
    )
    assert served.replies == local.replies
    greedy = {"temperature": 0, "max_new_tokens": 8}
    out = reflectory.trace(model, rows, output_dir=tmp_path, backend=backend, sampling=greedy)
    assert reflectory.mining.traces.read_attempts(out) == local.replies


@pytest.mark.parametrize("strategy", ["self_refine", "debate", "majority_vote"])
def test_a_strategy_makes_the_same_calls_on_a_server(strategy, folders, url):
    """To most of these, the random model's draft is empty, and nothing follows."""
    model, rows = str(folders["other"]), [{"question": f"{n} + 1?", "answer": 1} for n in range(8)]
    keys = {"samples": 3} if strategy == "majority_vote" else {"rounds": 1}
    local, served = (
        reflectory.evaluate(
            model, rows, strategy={"name": strategy, **keys}, max_new_tokens=12, backend=one
        ).replies
        for one in (None, {"name": "vllm", "urls": {model: url + "/v1"}})
    )
    assert any(len(reply.calls) > 1 for reply in served)
    if strategy == "majority_vote":  # each back end has random numbers of its own
        assert all(len({call.text for call in reply.calls}) > 1 for reply in served)
    else:
        assert served == local


def tool_problems():
    calculator = Environment(name="calculator", max_turns=3)
    tools = json.dumps(describe(calculator)["tools"])
    return [Problem(f"{n} * 7?", "7", environment=calculator.stored, tools=tools) for n in range(4)]


def test_an_episode_keeps_its_tokens_and_reads_each_observation(folders, url):
    resources = serving.resources(folders, urls={"student": url})
    requests = [Request(problem) for problem in catalogue.games()]
    with resources.generating("student") as generator:
        played = generate(generator, requests, Sampling(max_new_tokens=60), 0)
    assert [len(t.trained_turns) for t in played] == [3] * 4
    assert all(Author.ENVIRONMENT in t.authors and t.reward is not None for t in played)
    assert_as_transformers(played, resources.model("student"))


def test_a_tool_is_called_and_its_result_is_read(folders, url, tmp_path):
    """A tiny model learns one episode by heart, and then plays it on the server."""
    call = "calculator(6 * 7)"  # as this model is asked to write it
    [problem] = tool_problems()[:1]
    problem = replace(problem, answer="42", tools=problem.tools)
    solved = replace(problem, solution="42", dialogue=(call, "42", "42", ""))
    options = {"steps": 60, "prompts_per_step": 1, "learning_rate": 1e-2, "max_new_tokens": 80}
    serving.train(serving.resources(folders), tmp_path, "sft", [solved], **options)
    resources = serving.resources({"taught": tmp_path / "model"}, urls={"taught": url})
    with resources.generating("taught") as generator:
        [played] = generate(
            generator, [Request(problem)], Sampling(temperature=0, max_new_tokens=80), 0
        )
    assert played.dialogue[:3] == (call, "42", "42") and not played.invalid_turns


def learn(folders, out, url, **options):
    rows = [{"question": f"What is {n}?"} for n in range(8)]
    trained = reflectory.train(
        folders["student"],
        rows,
        share_of_letters,
        output_dir=out,
        backend={"name": "vllm", "urls": {str(folders["student"]): url}},
        **{"method": GRPO, "steps": 14, "prompts_per_step": 4, "max_new_tokens": 4} | options,
    )
    return trained.history


def share_of_letters(response, truncated):
    return sum(c.isascii() and c.isalpha() for c in response) / max(len(response), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 5e-3},
        {
            # An adapter cannot change the head, which makes this task much harder for it.
            "adapter": {"rank": 16},
            "method": GRPO | {"rollouts": 16},
            "learning_rate": 1e-2,
            "max_new_tokens": 1,
            "steps": 36,
        },
        {"learning_rate": 5e-3, "rollouts_ahead": True},
    ],
    ids=["full", "lora", "ahead"],
)
def test_grpo_learns_through_the_server(options, folders, url, tmp_path):
    history = learn(folders, tmp_path, url, **options)
    rewards, gaps = ([step[name] for step in history] for name in ("reward", "sampler_gap"))
    if "rollouts_ahead" in options:
        assert [step["policy_lag"] for step in history] == [0] + [1] * 13
        assert gaps[0] < 1e-3 and min(gaps[1:4]) > 1e-2
    else:
        assert max(gaps) < 1e-3  # after every update, so each was sent
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.25
    assert len(client.Client(url).get("/v1/models")["data"]) == 1  # no adapter is left
    assert not list(tmp_path.rglob("served"))


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    "problems", [catalogue.questions(), catalogue.games()], ids=["one", "many"]
)
def test_a_resumed_run_loses_no_rollout_that_was_made_ahead(problems, folders, url, tmp_path):
    def run(name, on_step=None):
        resources = serving.resources(folders, urls={"student": url})
        options = {"steps": 4, "rollouts_ahead": True, "max_new_tokens": 30}
        return serving.train(resources, tmp_path / name, GRPO, problems, None, on_step, **options)

    def stop(history):
        if len(history) == 3:
            raise Stop

    whole = run("whole")
    with pytest.raises(Stop):
        run("cut", stop)
    resumed = run("cut")
    assert resumed.resumed_from == 2
    for name in ("policy_lag", "reward", "length"):
        assert [s[name] for s in resumed.history] == [s[name] for s in whole.history]
    assert_same_update(folders, tmp_path / "cut/model", tmp_path / "whole/model")


def assert_same_update(folders, found, expected):
    start, found, expected = (
        torch.cat([w.flatten() for w in load_file(folder / "model.safetensors").values()])
        for folder in (folders["student"], found, expected)
    )
    assert (found - expected).norm() < 0.02 * (expected - start).norm()


def test_weights_that_were_not_sent_stop_the_run(folders, url, tmp_path, monkeypatch):
    export = generation.export
    first = serving.resources(folders).model("student")
    monkeypatch.setattr(generation, "export", lambda policy, folder: export(first, folder))
    resources = serving.resources(folders, urls={"student": url})
    with pytest.raises(ReflectoryError, match="weights are stale"):
        serving.train(resources, tmp_path, GRPO, learning_rate=3e-2, prompts_per_step=4)


def test_another_run_on_the_same_server_is_noticed(folders, url):
    resources = serving.resources(folders, urls={"student": url, "other": url})
    with resources.generating("student") as ours, resources.generating("other") as theirs:
        for generator in (ours, theirs):
            generate(generator, REQUESTS[:1], Sampling(max_new_tokens=2), 0)
        with pytest.raises(StaleWeights, match="another stage or run"):
            generate(ours, REQUESTS[:1], Sampling(max_new_tokens=2), 0)


def test_a_server_that_cannot_hold_the_model_is_refused(folders, url, teachers_url, tmp_path):
    for name, address, cause in [
        ("shallow", url, "whose num_hidden_layers is not"),
        ("student", teachers_url, r"holds .*teacher, and not .*student"),
    ]:
        with (
            serving.resources(folders, urls={name: address}).generating(name) as generator,
            pytest.raises(ReflectoryError, match=cause),
        ):
            generate(generator, REQUESTS[:1], Sampling(max_new_tokens=2), 0)
    with pytest.raises(ReflectoryError, match="VLLM_SERVER_DEV_MODE=1"):
        serving.train(serving.resources(folders, urls={"student": teachers_url}), tmp_path, GRPO)


def test_a_token_that_the_tokenizer_lacks_is_drawn_again(folders, teachers_url):
    """The teacher's head stands for a padded one, to a tokenizer with only half its tokens."""
    resources = serving.resources(folders, urls={"teacher": teachers_url})
    with resources.generating("teacher") as generator:
        generator.chat.vocabulary_size = 150
        for temperature in (0, 1):
            sampling = Sampling(max_new_tokens=4, temperature=temperature)
            for made in generate(generator, REQUESTS[::2], sampling, 0):
                assert max(made.reply) < 150
                assert len(made.reply) == 4 or made.ending is Ending.STOPPED


TOP_K = {"name": "opd", "teacher": "teacher", "tokens": "top_k", "top_k": 5}


@pytest.mark.parametrize(
    "method",
    [
        {"name": "opd", "teacher": "teacher", "tokens": "sampled"},
        TOP_K,
        TOP_K | {"top_k_of": "teacher", "divergence": "forward_kl"},
        TOP_K | {"top_k_of": "union", "tail": True},
        TOP_K | {"top_k_of": "intersection", "top_k": 40},
        {"name": "tgpo", "teacher": "teacher", "weight": 1.0},
        {"name": "distilled_rl", "teacher": "teacher"},
        {"name": "mopd", "teachers": {"a": "teacher", "b": "other"}},
        {"name": "reopold", "teacher": "teacher"},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
@pytest.mark.parametrize(
    "problems", [catalogue.questions(), catalogue.games()], ids=["one", "many"]
)
def test_a_served_teacher_gives_the_local_ones_gradient(method, problems, folders, teachers_url):
    chosen = catalogue.find_method(method["name"]).model_validate(method)
    served = serving.resources(folders, scorers=["teacher"], urls={"teacher": teachers_url})
    gradients = []
    for resources in (serving.resources(folders), served):
        policy = resources.trainable("student")
        options = {"prompts_per_step": 4, "max_new_tokens": 30}
        gradients.append(catalogue.first_step(chosen, problems, resources, policy, **options)[2])
    assert served.model("teacher").device.type == "meta"
    tiny.assert_close(*gradients, 1e-3)


def test_two_processes_share_a_server_and_train_as_one_would(folders, url, teachers_url, tmp_path):
    models = str(folders["student"].parent)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": paths, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, *torchrun, __file__, models, tmp_path / "two", url, teachers_url]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=900)
    distil(models, tmp_path / "one", url, teachers_url)
    assert_same_update(folders, tmp_path / "two", tmp_path / "one")


def distil(models, out, url, teachers_url):
    student, teacher = f"{models}/student", f"{models}/teacher"
    reflectory.train(
        student,
        [{"question": f"What is {n}?"} for n in range(8)],
        method=TOP_K | {"teacher": teacher},
        backend={
            "name": "vllm",
            "scorers": [teacher],
            "urls": {student: url, teacher: teachers_url},
        },
        output_dir=out,
        **{"steps": 3, "prompts_per_step": 3, "max_new_tokens": 6, "learning_rate": 1e-3},
        rollouts_ahead=True,
    )


if __name__ == "__main__":
    distil(*sys.argv[1:])
