"""Tiny judges and reward models on disk, a hosted judge, and a way to grade with them."""

from contextlib import contextmanager

import tiny
import torch
from stand_in import completion, question_of, serving
from transformers import AutoModelForSequenceClassification

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.judges.running import running_judges
from reflectory.engine.loading.pretrained import save_folder
from reflectory.engine.loading.resources import Resources
from reflectory.settings import parse
from reflectory.tasks.graders.base import Response
from reflectory.tasks.graders.dispatch import AnyGrader
from reflectory.tasks.problems import Problem

ASKED = Problem("Where is my parcel?", "")


def save_judge(folder, architecture="llama", seed=0, tokenizer=None, **overrides):
    tokenizer = tokenizer or tiny.shared_tokenizer()
    save_folder(tiny.network(architecture, seed, tokenizer, **overrides), tokenizer, folder)
    return str(folder)


def save_reward_model(folder, architecture="llama", tokenizer=None, **overrides):
    tokenizer = tokenizer or tiny.shared_tokenizer()
    config = tiny.network(architecture, 0, tokenizer, **{"num_labels": 1, **overrides}).config
    torch.manual_seed(0)
    save_folder(AutoModelForSequenceClassification.from_config(config), tokenizer, folder)
    return str(folder)


def grader(given):
    return parse(AnyGrader, given, "grader", "The test")


def in_force(**chat):
    return running_judges(Resources({}, ChatSettings(**chat)))


def grades(given, replies, problem=ASKED, **chat):
    """Each reply is a text, or a whole `Response`."""
    responses = [one if isinstance(one, Response) else Response(problem, one) for one in replies]
    with in_force(**chat):
        return grader(given)(responses)


def scores(*given, **options):
    return [grade.score for grade in grades(*given, **options)]


@contextmanager
def hosted(answer, **keys):
    """Yields an endpoint whose model answers each question so, and the requests that it got."""
    requests = []

    def respond(request):
        requests.append(request)
        said = answer(question_of(request))
        return completion(said) if isinstance(said, str) else said

    with serving(respond) as url:
        yield {"url": f"{url}/v1", "name": "judge", "retries": 0, **keys}, requests
