"""Tiny models that vLLM can serve, and training them with a back end."""

import catalogue
import tiny

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.engine.vllm.settings import Vllm
from reflectory.methods.arms import Student
from reflectory.runs.run import run_training
from reflectory.training.settings import Checkpointing

# Its attention takes no smaller heads than these.
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SHAPE |= {"max_position_embeddings": 512, "attention_dropout": 0.0, "initializer_range": 0.1}
ARGUMENTS = ("--enforce-eager", "--kv-cache-memory-bytes=30000000", "--gpu-memory-utilization=0.02")
STOPS = [*range(150, 200)]  # so that a random model's turns are short


def save_models(folder):
    """The teacher has a token that the student lacks, and `padded` has rows that are no token."""
    ours, theirs = tiny.shared_tokenizer(), tiny.new_tokenizer()
    theirs.add_special_tokens({"additional_special_tokens": ["<|extra|>"]})
    kinds = {
        "student": (0, ours, {}),
        "other": (1, ours, {}),
        "teacher": (2, theirs, {}),
        "padded": (3, ours, {"vocab_size": 2 * len(ours)}),
        "shallow": (4, ours, {"num_hidden_layers": 1}),
    }
    for name, (seed, tokenizer, own) in kinds.items():
        network = tiny.network("llama", seed, tokenizer, **SHAPE | own)
        stops = STOPS[:25] if name == "teacher" else STOPS
        network.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]
        save_folder(network, tokenizer, folder / name)
    return {name: folder / name for name in kinds}


def resources(folders, precision="fp32", **backend):
    served = Vllm(arguments=ARGUMENTS, **backend) if backend else None
    return Resources(folders, ChatSettings(), precision, served)


def train(resources, out, method, problems=None, adapter=None, on_step=None, **training):
    usual = {"steps": 3, "prompts_per_step": 2, "max_new_tokens": 8, "learning_rate": 1e-3}
    arm = Student(start="student", method=method, training=usual | training, adapter=adapter)
    return run_training(
        arm,
        problems or catalogue.questions(),
        resources,
        seed=0,
        output_dir=out / "model",
        checkpoint_dir=out / "checkpoints",
        checkpointing=Checkpointing(every_steps=1),
        on_step=on_step,
    )
