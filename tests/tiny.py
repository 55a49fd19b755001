"""Tiny real transformers, and ways to look at one training step."""

from dataclasses import replace
from functools import cache

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.new_tokenizers import learn_tokenizer
from reflectory.engine.loading.pretrained import wrap
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model_input import ModelInput
from reflectory.engine.trajectory import Author, Request, Trajectory
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.arithmetic import generate_problems
from reflectory.training.batch import Batch, Step
from reflectory.training.learner import Learner
from reflectory.training.losses.signals import LossBatch
from reflectory.training.objective import Setup
from reflectory.training.settings import Training
from reflectory.training.step import accumulate_gradients

PROBLEMS = generate_problems(12, seed=0, for_test=False)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
SHARING = {
    "llama": {**SHAPE, "attention_dropout": 0.5},
    "qwen3": {**SHAPE, "head_dim": 8},
    "gemma3_text": {
        **SHAPE,
        "head_dim": 8,
        "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 3.0,
    },
    "mistral": {**SHAPE, "sliding_window": 7},
    "granite": {**SHAPE, "logits_scaling": 4.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "gemma2": {**SHAPE, "head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 1.0},
}
PLAIN = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "lfm2": {**SHAPE, "layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
}


def new_tokenizer(size=300):
    return learn_tokenizer([p.question + p.solution for p in PROBLEMS], size)


shared_tokenizer = cache(new_tokenizer)


def network(architecture="llama", seed=0, tokenizer=None, **overrides):
    tokenizer = tokenizer or shared_tokenizer()
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None, "bos_token_id": None}
    options = {**(SHARING | PLAIN)[architecture], "vocab_size": len(tokenizer), **ids, **overrides}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **options))


def model(architecture="llama", seed=0, tokenizer=None, **overrides):
    tokenizer = tokenizer or shared_tokenizer()
    built = network(architecture, seed, tokenizer, **overrides)
    return wrap(built, tokenizer, ChatSettings(), f"{architecture}{seed}")


def plain_logprobs(built, tokens, temperature=1.0):
    """[tokens, vocabulary], by transformers alone."""
    logits = built.eval()(torch.tensor([list(tokens)]), use_cache=False).logits[0]
    return (logits / temperature).log_softmax(-1)


def inputs(sequences):
    return [ModelInput(tuple(ids)) for ids in sequences]


def sample(model, prompts, sampling, seed, **options):
    """Completions of plain lists of ids."""
    return LocalGenerator(model).generate(inputs(prompts), sampling, seed, **options)


def word_tokenizer(words, size):
    """These words, then a stop token, then fillers."""
    tokens = [*words, "c", *(f"w{index}" for index in range(size - len(words) - 1))]
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, words[0]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="c")


def constant_model(probabilities):
    """Predicts these probabilities of a, b and the stop token. Only its head's bias trains."""
    tokenizer = word_tokenizer(["a", "b"], 3)
    config = AutoConfig.for_model("phi", **SHAPE, vocab_size=16, eos_token_id=2, bos_token_id=None)
    built = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    built.lm_head.weight.zero_()
    built.lm_head.bias[:3] = torch.tensor(probabilities).log()
    built.lm_head.bias.requires_grad_()
    return wrap(built, tokenizer, ChatSettings(), "constant")


class InMemory(Resources):
    """Models as objects; mined data as folders."""

    def __init__(self, **named):
        super().__init__(
            {name.replace("_before", ".before"): v for name, v in named.items()}, ChatSettings()
        )

    def model(self, name):
        return self.folder(name)


def step_for(policy, number=0, memory=None, **training):
    options = {"steps": 10, "prompts_per_step": 3, "max_new_tokens": 8, **training}
    return Step(number, 0, policy, Training(**options), {} if memory is None else memory)


def objective_of(method, policy, problems=PROBLEMS, **named):
    return method.objective(Setup(policy, problems, InMemory(**named)))


def rewarded(trajectories):
    """A random model solves nothing, so this gives every group a mix of rewards."""
    return [replace(t, reward=float(row % 3 == 0)) for row, t in enumerate(trajectories)]


def wrote(tokens, logprobs=None, group=0, **fields):
    """A trajectory for a `constant_model`."""
    asked = Trajectory(Request(Problem("a", "1"), group), **fields).extended([0], Author.PROMPT)
    return asked.extended(tokens, Author.POLICY, logprobs)


def loss_and_gradient(terms, step, trajectories, shapers=()):
    parameters = [p for p in step.policy.network.parameters() if p.requires_grad]
    step.policy.network.zero_grad()
    lesson = LossBatch.of(Batch(step, trajectories, shapers), terms)
    values = accumulate_gradients(Learner(step.policy), [lesson])
    return values["loss"], flat_gradient(parameters)


def flat_gradient(parameters):
    return torch.cat([(p * 0 if p.grad is None else p.grad).detach().flatten() for p in parameters])


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest entry, which suits whole gradients."""
    found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
    assert found.shape == expected.shape
    assert expected.abs().max() > 0
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
