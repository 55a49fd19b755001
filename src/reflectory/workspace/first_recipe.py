"""A recipe to start from, which suits a user's file and this machine."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil
from ruamel.yaml import YAML

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.storage import FORMAT
from reflectory.tasks.data.sources import Source
from reflectory.tasks.grading.choice_reader import names_options
from reflectory.tasks.labels import are_labels
from reflectory.tasks.reading.entries import Entry
from reflectory.workspace.config.params import parse

Params = dict[str, Any]

FEWEST_PROBLEMS, PROMPTS_PER_STEP, EPOCHS = 20, 8, 3
LONGEST_LIST = 2000  # characters of labels in the system prompt
BYTES_IN_A_TOKEN = 3  # a little under English, to leave room
_COMMITS = {
    "SmolLM2-135M": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "SmolLM2-360M": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "SmolLM2-1.7B": "31b70e2e869a7173562077fd711b654946d38674",
    "SmolVLM-256M": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
}
# One tile in place of 17, which would take a CPU a minute for each image
_ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_gb: float
    gpu_memory_gb: float = 0

    @classmethod
    def here(cls) -> Self:
        import torch

        gpu = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
        return cls(torch.get_num_threads(), psutil.virtual_memory().total / 1e9, gpu / 1e9)

    @property
    def has_gpu(self) -> bool:
        return self.gpu_memory_gb > 0

    @property
    def model(self) -> str:
        if self.gpu_memory_gb >= 20:
            return "SmolLM2-1.7B"
        is_roomy = self.gpu_memory_gb >= 12 or (
            self.cores >= 8 and self.memory_gb >= 16 and not self.has_gpu
        )
        return "SmolLM2-360M" if is_roomy else "SmolLM2-135M"


def recipe_for(given: Params, workspace: Path, machine: Machine) -> tuple[str, str]:
    """The text of params.yaml, and a sentence on it. `given` is the file's source."""
    source = parse(Source, given, given_in="The command")
    entries = [entry for entry in source.load(0, for_test=False) if not entry.fault]
    can_use = source.chosen_grader.can_use
    tested = [
        e for e in entries if e.is_ranked or e.answer == "" or (e.answer and can_use(e.answer))
    ]
    if entries and not tested:
        raise ReflectoryError(
            f"{source.file} has no preferences, and no answers that can be checked. "
            "Name its answers with --column answer=NAME, or a reward function of your own with "
            "--grader FILE.py:FUNCTION."
        )
    if (count := len({entry.as_problem().id for entry in tested})) < FEWEST_PROBLEMS:
        raise ReflectoryError(
            f"{source.file} has {count} different problems that can be tested, and a recipe needs "
            f"{FEWEST_PROBLEMS}. `reflectory problems` shows what is read from it."
        )
    # Preferences have no rival prompt to choose, and their test needs enough of the rarer thumb.
    is_ranked = any(entry.is_ranked for entry in tested)
    held_out = min(count // (3 if is_ranked else 5), 1000 if machine.has_gpu else 200)
    validation = 0 if is_ranked else min(count // 10, 64)
    passes = math.ceil(EPOCHS * (count - held_out - validation) / PROMPTS_PER_STEP)
    has_images = any(entry.as_problem().images for entry in entries)
    if has_images and _names_images_from_here(source):
        given = given | {"image_folder": "."}
    model = "SmolVLM-256M" if has_images else machine.model
    task = _Task.of(tested, "grader" in given, machine)
    students = task.arms(min(passes, 300 if machine.has_gpu else 24), model == "SmolLM2-1.7B")
    chat = {
        "system": task.system,
        "image_options": has_images and not machine.has_gpu and _ONE_TILE,
    }
    params = {
        "format": FORMAT,
        "seeds": [0, 1, 2] if machine.has_gpu else [0],
        "chat": {key: value for key, value in chat.items() if value},
        "data": {
            "train": {"mine": task.source | _with_paths_from(workspace, given)},
            "held_out_problems": held_out,
            "validation_problems": validation,
        },
        "models": {"base": {"hub": f"HuggingFaceTB/{model}-Instruct", "revision": _COMMITS[model]}},
        "students": students,
        "probe": False,
        "evaluation": {"max_new_tokens": max(2 * task.reply_tokens, 64)},
    }
    if task.system and any(e.as_problem().messages[0]["role"] == "system" for e in tested):
        note(f"Rows with a system prompt of their own will not be told: {task.system:.200}")
    YAML().dump(params, text := io.StringIO())
    summary = (
        f"The recipe trains {model} with {' and '.join(task.methods)} on {count:,} {task.kind}, "
        f"less the {held_out + validation:,} that it sets aside."
    )
    return f"# {summary}\n# Its settings are a first guess.\n{text.getvalue()}", summary


@dataclass(frozen=True)
class _Task:
    kind: str
    methods: tuple[str, ...]
    source: Params
    system: str | None = None
    reply_tokens: int = 32

    @classmethod
    def of(cls, entries: Sequence[Entry], has_grader: bool, machine: Machine) -> Self:
        if rated := [replies for entry in entries if entry.is_ranked for replies in entry.feedback]:
            method = "dpo" if 2 * sum(map(all, rated)) > len(rated) else "kto"
            return cls("prompts with preferences", (method,), {})
        solutions = [entry.solution for entry in entries if entry.solution]
        answers = [entry.answer for entry in entries if entry.answer]
        worked = [entry for entry in entries if entry.solution and entry.solution != entry.answer]
        has_options = any(e.choices or names_options(e.answer or "", e.question) for e in entries)
        if are_labels(answers) and not has_options and 2 * len(worked) <= len(entries):
            listed = ", ".join(sorted({*answers}))
            system = f"Reply with only one of these labels: {listed}"
            asked = system if len(listed) <= LONGEST_LIST else "Reply with only the label."
            tokens = max(len(label.encode()) for label in answers) + 8  # a byte is a token at worst
            # `sft` imitates the labels only if no row has a solution.
            methods = ("sft", "grpo") if len(solutions) in (0, len(entries)) else ("grpo",)
            return cls("labelled texts", methods, {"grader": "exact"}, asked, tokens)
        is_text = not has_grader and not any(answer[0] in "{[" for answer in answers)
        asked = 'End with "The answer is" and your answer.' * is_text
        if 2 * len(solutions) > len(entries):
            tokens = max(_room_for(solutions), 64)
            return cls("problems with solutions", ("sft", "grpo"), {}, asked, tokens)
        tokens = _room_for(answers) + (512 if machine.has_gpu else 96)
        return cls("problems", ("grpo",), {}, asked, tokens)

    def arms(self, steps: int, with_adapter: bool) -> Params:
        """GRPO follows `sft` if there is one, since it learns only once some replies are right."""

        def phase(method: str) -> Params:
            rate = {"sft": 5e-5, "grpo": 2e-5}.get(method, 1e-5)
            training = {"steps": steps, "prompts_per_step": PROMPTS_PER_STEP}
            lengths = {"max_new_tokens": self.reply_tokens} if method == "grpo" else {}
            learning = {"learning_rate": float(f"{rate * (10 if with_adapter else 1):g}")}
            return {"method": method, "training": training | learning | lengths}

        def arm(*methods: str) -> Params:
            own = {"phases": [*map(phase, methods)]} if methods[1:] else phase(methods[0])
            return {"start": "base", **own, **({"adapter": {"rank": 16}} if with_adapter else {})}

        firsts = (self.methods[:count] for count in range(1, len(self.methods) + 1))
        return {"_then_".join(methods): arm(*methods) for methods in firsts}


def _room_for(replies: Sequence[str]) -> int:
    """Tokens for all but the longest hundredth."""
    sizes = sorted(len(reply.encode()) for reply in replies) or [0]
    return min(sizes[int(0.99 * len(sizes))] // BYTES_IN_A_TOKEN + 12, 1024)


def _names_images_from_here(source: Source) -> bool:
    """From the working folder, and not from their file's."""
    folders = {file.path.parent for file in source.files()}
    beside = (source.model_copy(update={"image_folder": str(one)}) for one in folders)
    return not {*source.image_files()} <= {path for one in beside for path in one.image_files()}


def _with_paths_from(workspace: Path, source: Params) -> Params:
    """The stages run in the workspace, and the command may not."""

    def moved(path: str) -> str:
        whole, root = Path(path).expanduser().resolve(), workspace.resolve()
        return str(whole.relative_to(root) if whole.is_relative_to(root) else whole)

    file, is_function, function = source.get("grader", "").rpartition(".py:")
    grader = {"grader": f"{moved(file + '.py')}:{function}"} if is_function else {}
    return source | {k: moved(source[k]) for k in ("file", "image_folder") if k in source} | grader
