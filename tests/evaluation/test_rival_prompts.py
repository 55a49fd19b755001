"""What a rival prompt shows a model, and how one is chosen."""

from dataclasses import dataclass, field, replace

import families
import pytest
import tiny
from catalogue import games, talker
from hypothesis import given
from hypothesis import strategies as st

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation import decoders
from reflectory.engine.generation.generator import Completion
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.report.rivals import in_words
from reflectory.evaluation.rivals.choice import Rivals
from reflectory.evaluation.rivals.pools import Pool
from reflectory.evaluation.rivals.prompts import RivalPrompt
from reflectory.runs.grading import Grading
from reflectory.settings import parse
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.graders.dispatch import AnyGrader, using_grader
from reflectory.tasks.messages import stored_tools, with_calls
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.arithmetic import generate_problems

BRIEF, WORKING = Rivals().brief, Rivals().working
TEST = Evaluation(max_new_tokens=8)
TEAMS = ["delivery", "pin", "transfer", "cash", "identity", "exchange", "refund", "fraud"]
EXACT = '{"name":"exact"}'


@dataclass
class Scripted:
    """Answers by a rule on the prompt's text, and keeps what it was asked."""

    rule: object = lambda prompt: "0"
    chat: Chat = field(default_factory=lambda: Chat(tiny.shared_tokenizer(), ChatSettings()))
    max_length: int = 4096
    asked: list = field(default_factory=list)
    rows: list = field(default_factory=list)

    def generate(self, prompts, sampling, seed, **options):
        texts = [self.chat.tokenizer.decode(prompt.ids) for prompt in prompts]
        self.asked += texts
        self.rows.append(sampling.batch_rows)
        replies = [self.chat.reply(self.rule(text)) for text in texts]
        return [Completion(reply, [0.0] * len(reply), Ending.STOPPED) for reply in replies]


def sums(first, count, **fields):
    return [Problem(f"Double {n}.", str(2 * n), **fields) for n in range(first, first + count)]


def doubled(prompt):
    return str(2 * int(prompt.rpartition("Double ")[2].partition(".")[0]))


def worked(first, count):
    return [replace(p, solution=f"Twice that is {p.answer}.") for p in sums(first, count)]


def chosen(generator, tested, train, validation=(), **keys):
    return Rivals(**keys).choose(generator, TEST, {"exam": tested}, train, validation).get("exam")


@pytest.mark.parametrize(
    ("works", "name"),
    [
        (lambda shots, brief: shots and not brief, "examples"),
        (lambda shots, brief: brief and not shots, "brief"),
        (lambda shots, brief: brief and shots, "brief_with_examples"),
    ],
)
def test_the_best_on_validation_is_chosen_and_no_test_problem_is_asked(works, name):
    def rule(prompt):
        return doubled(prompt) if works(prompt.count("Double") > 1, BRIEF in prompt) else "1"

    generator, validation = Scripted(rule), sums(200, 70)
    choice = chosen(generator, sums(500, 9), worked(100, 40), validation, problems=70)
    assert choice.prompt.name == name and choice.tried[name]["value"] == 1
    asked = {doubled(prompt) for prompt in generator.asked}
    assert asked < {problem.answer for problem in validation}
    # The others were clearly worse after one round, so there was no second.
    assert len(generator.asked) == 4 * 64
    assert choice.described()["chosen_on"] == {"validation": 64, "training": 0}


def test_prompts_that_are_close_are_compared_on_all_the_problems_allowed():
    generator = Scripted(doubled)
    choice = chosen(generator, sums(500, 9), sums(100, 40), sums(200, 80), problems=70)
    assert {own["problems"] for own in choice.tried.values()} == {70}
    assert choice.prompt.name == "examples" and len(choice.prompt.examples) == 4


def test_a_users_instruction_is_tried_alone_and_with_examples_and_may_place_the_question():
    generator = Scripted(lambda prompt: doubled(prompt) * ("[Double" in prompt))
    own = {"framed": "Work out [{question}] in \\boxed{}.", "calm": "Stay calm."}
    choice = chosen(generator, sums(500, 3), worked(100, 40), instructions=own, brief=None)
    names = {"examples", "framed", "framed_with_examples", "calm", "calm_with_examples"}
    assert (
        choice.tried.keys() == {*names, "working"} and choice.prompt.name == "framed_with_examples"
    )
    assert choice.described()["messages"][-1]["content"] == own["framed"]


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 20))
def test_examples_are_never_validation_or_test_problems(trained, validated, size):
    tested, train, validation = sums(0, 5), sums(3, trained), sums(100, validated)
    train = [problem for problem in train if problem not in tested] + tested[:1]
    pool = Pool.like(tested, train, validation, size)
    assert not {*pool.to_show} & {*pool.to_choose_on, *validation, *tested}
    assert not {*pool.to_choose_on} & {*tested}
    assert len({*pool.to_choose_on} & {*validation}) == min(size, validated)
    assert len(pool.to_choose_on) == min(size, validated + (len(train) - 1) // 2)
    assert pool == Pool.like(tested, train[::-1], validation[::-1], size)


def test_examples_cover_the_labels_even_rare_ones():
    labels = [*TEAMS[:2] * 60, *TEAMS[2:] * 9]
    train = [Problem(f"Message {n}", label, grader=EXACT) for n, label in enumerate(labels)]
    tested = [Problem("Where is my card?", "delivery", grader=EXACT)]
    choice = chosen(Scripted(), tested, train, problems=8)
    assert sorted(example.solution for example in choice.prompt.examples) == sorted(TEAMS)
    assert "labels" not in choice.tried
    more = chosen(Scripted(), tested, train, problems=8, examples=16).prompt.examples
    assert sorted(example.solution for example in more) == sorted(TEAMS * 2)


def test_worked_solutions_are_not_mixed_with_bare_answers_and_a_wrong_one_is_not_shown():
    worked = [
        replace(p, solution=f"Add it to itself. The answer is {p.answer}.") for p in sums(0, 3)
    ]
    wrong = Problem("Double 7.", "14", "The answer is 15.")
    train, validation = [*sums(100, 30), *worked, wrong], sums(200, 4)
    shown = chosen(Scripted(), sums(500, 3), train, validation, problems=4, examples=5).prompt
    assert {*shown.examples} == {*worked}


@pytest.mark.parametrize("is_own_solution", [False, True])
def test_with_only_answers_the_examples_keep_the_models_working(is_own_solution):
    def rule(prompt):
        """It works out some problems unprompted, and all of them after seeing that done."""
        is_shown_bare = prompt.count("Double") > 1 and "Twice" not in prompt
        is_easy = doubled(prompt).endswith("0") and not is_shown_bare and BRIEF not in prompt
        return f"Twice that is {doubled(prompt)}." if is_easy or "Twice" in prompt else "1"

    train = [replace(p, solution=p.answer) if is_own_solution else p for p in sums(100, 80)]
    choice = chosen(generator := Scripted(rule), sums(500, 3), train, problems=32)
    assert choice.prompt.name == "examples"
    assert [example.solution[:5] for example in choice.prompt.examples] == ["Twice"] * 4
    assert (choice.tried["examples"]["value"], choice.tried["bare_answers"]["value"]) == (1, 0)
    assert len(generator.asked) == Rivals(problems=32).most_replies


def test_the_working_is_asked_for_alone_unless_that_is_switched_off():
    generator = Scripted(lambda prompt: doubled(prompt) if WORKING in prompt else "1")
    problems = sums(500, 3), sums(100, 40), sums(200, 3)
    choice = chosen(generator, *problems, problems=8)
    assert choice.tried.keys() == {"examples", "brief", "brief_with_examples", "working"}
    assert in_words(choice.described()) == "a request to show the working"
    assert choice.chosen_on == {"validation": 3, "training": 5}
    assert "working" not in chosen(generator, *problems, problems=8, working=None).tried


@pytest.mark.parametrize(
    ("grader", "answer"),
    [
        (EXACT, lambda n: TEAMS[n % 2]),
        ('{"name":"token_f1"}', lambda n: f"Thank you for message {n}."),
        ('{"name":"pattern","pattern":"ok"}', lambda n: ""),
    ],
)
def test_no_working_is_asked_for_labels_or_for_replies_that_are_graded_whole(grader, answer):
    first, *train = [Problem(f"Message {n}", answer(n), grader=grader) for n in range(20)]
    choice = chosen(Scripted(lambda prompt: "ok"), [first], train, problems=4)
    assert choice.tried.keys() == {"examples", "brief", "brief_with_examples"}


@pytest.mark.parametrize(("count", "examples"), [(30, 4), (8, 0)])
def test_labels_that_the_examples_do_not_cover_are_listed(count, examples):
    labels = [f"team_{first}{second}" for first in "abcde" for second in "uvwxyz"][:count]
    train = [Problem(f"Ticket {n}.", labels[n % count], grader=EXACT) for n in range(4 * count)]

    def rule(prompt):
        """It can give any label that it has seen."""
        label = labels[int(prompt.rpartition("Ticket ")[2].partition(".")[0]) % count]
        return label if label in prompt else "other"

    tested = [Problem("Help.", "only_in_the_test", grader=EXACT)]
    choice = chosen(Scripted(rule), tested, train, problems=8, examples=examples)
    assert choice.prompt.instruction.splitlines()[1:] == labels
    assert choice.tried["labels"]["value"] == 1 > choice.tried["brief"]["value"]
    assert in_words(choice.described()).endswith("a list of the labels")
    assert "labels" not in chosen(Scripted(), tested, train, problems=2, labels=None).tried


def test_the_benchmarks_grader_chooses_where_the_training_one_would_choose_otherwise():
    generator = Scripted(lambda prompt: doubled(prompt) if WORKING in prompt else "ok")
    train = sums(100, 20, grader='{"name":"pattern","pattern":"ok"}')
    choice = chosen(generator, sums(500, 3), train, problems=4)
    assert choice.prompt.name == "working" and choice.tried["brief"]["value"] == 0


@pytest.mark.parametrize(
    ("grader", "fields", "is_regraded"),
    [
        ('{"name":"numeric"}', {"answer": "4"}, True),
        ('{"name":"numeric"}', {"answer": "Paris"}, False),
        ('{"name":"numeric"}', {"answer": ""}, False),
        ('{"name":"reasoning_gym"}', {"answer": "4"}, False),
        ('{"name":"json_schema","column":"form"}', {"answer": "", "row": '{"form": {}}'}, True),
        ('{"name":"json_schema","column":"form"}', {"answer": "", "row": '{"form": "{"}'}, False),
        ('{"name":"json_schema","column":"form"}', {"answer": ""}, False),
    ],
)
def test_a_problem_keeps_its_grader_if_the_benchmarks_cannot_grade_it(grader, fields, is_regraded):
    tested = Problem("Tested?", "1", grader=grader, row='{"form": {}}')
    [shown] = Pool.like([tested], [Problem("Trained?", grader=EXACT, **fields)], [], 4).to_show
    assert shown.grader == (grader if is_regraded else EXACT)


def test_the_stored_messages_are_those_that_the_model_was_shown():
    generator = Scripted(chat=Chat(tiny.shared_tokenizer(), ChatSettings(system="The recipe's.")))
    train = [conversation("Serve the shop.", p.question, answer=p.answer) for p in sums(0, 12)]
    benchmarks = {
        "shop": [conversation("Serve the shop.", "Hello.", "Welcome.", "Double 50.", answer="100")],
        "bare": sums(60, 1),
    }
    choices = Rivals(problems=2).choose(generator, TEST, benchmarks, train)
    for name, system in ("shop", "Serve the shop."), ("bare", "The recipe's."):
        [problem], stored = benchmarks[name], choices[name].described()["messages"]
        assert stored[0] == {"role": "system", "content": system}
        choices[name].prompt.attempts(generator, [problem], TEST)
        filled = [*stored[:-1], {"role": "user", "content": problem.question}]
        ids = generator.chat.encode_messages(filled, 4096).ids
        assert generator.chat.tokenizer.decode(ids) == generator.asked[-1]
        assert stored[-1]["content"] == "{question}"


def test_examples_are_of_several_kinds():
    train = generate_problems(60, 0, for_test=False, max_operations=1)
    shown = chosen(Scripted(), sums(0, 3), train, problems=2).prompt.examples
    assert {example.solution.split()[0] for example in shown} == {
        "Add",
        "Take",
        "Multiply",
        "Divide",
    }


def test_where_the_grader_rejects_bare_answers_the_models_own_right_replies_are_shown():
    def rule(prompt):
        knows_how = "<a>" in prompt or doubled(prompt).endswith("0")
        return f"<a>{doubled(prompt)}</a>" if knows_how else doubled(prompt)

    grading = Grading(lambda response, answer: response == f"<a>{answer}</a>")
    with using_grader(grading.grader):
        choice = chosen(Scripted(rule), sums(500, 3), sums(100, 80), problems=32)
    assert [example.solution[:3] for example in choice.prompt.examples] == ["<a>"] * 4
    assert choice.tried["examples"]["value"] == 1 > choice.tried["brief"]["value"]


def test_scores_decide_where_the_benchmark_has_them():
    generator = Scripted(lambda prompt: "a" if prompt.count(BRIEF) == 1 else "a b c d e f")
    grading = Grading({"function": lambda response: -len(response), "measure": "score"})
    train = [Problem(f"Chat {n}", "", f"Reply {n}") for n in range(20)]
    with using_grader(grading.grader):
        choice = chosen(generator, [Problem("Hello", "")], train)
    assert (choice.prompt.name, choice.tried["brief"]["value"]) == ("brief", -1)


def test_chats_that_have_no_grader_are_put_to_the_benchmarks():
    judge = parse(AnyGrader, {"name": "pattern", "pattern": "^ok"}, "", "").stored
    train = [Problem(f"Chat {n}", None, "ok then") for n in range(20)]
    generator = Scripted(lambda prompt: "ok" if prompt.count(BRIEF) > 1 else "no")
    choice = chosen(generator, [Problem("Hello", "", grader=judge)], train)
    assert choice.prompt.name == "brief_with_examples"


def test_each_benchmark_gets_examples_of_its_own_kind_and_like_ones_share_a_choice():
    tickets = [Problem(f"Ticket {n}", TEAMS[n % 2], grader=EXACT) for n in range(20)]
    train = [*sums(0, 20, source="small"), *sums(100, 20, source="big"), *tickets]
    benchmarks = {
        "big": sums(500, 2, source="big"),
        "other": sums(600, 2, source="other"),
        "third": sums(700, 2, source="third"),
        "routed": [Problem("Help", "pin", grader=EXACT, source="routed")],
    }
    choices = Rivals(problems=4).choose(Scripted(), TEST, benchmarks, train)
    assert {example.source for example in choices["big"].prompt.examples} == {"big"}
    assert {*choices["routed"].prompt.examples} < {replace(p, solution=p.answer) for p in tickets}
    assert choices["other"].prompt is choices["third"].prompt


def test_with_no_training_problems_the_request_alone_is_tested():
    choice = chosen(generator := Scripted(), sums(0, 3), [])
    assert (choice.prompt.name, choice.tried, generator.asked) == ("working", {}, [])
    assert choice.chosen_on == {"validation": 0, "training": 0}


def test_a_long_problem_gets_the_first_examples_and_a_longer_one_none():
    prompt = RivalPrompt("both", BRIEF, tuple(replace(p, solution=p.answer) for p in sums(0, 4)))
    generator = Scripted(max_length=220)
    problems = [Problem("7" * length, "1") for length in (1, 100, 180, 205)]
    prompt.attempts(generator, problems, TEST)
    shots = [text.count("Double") for text in generator.asked]
    assert shots[0] == 4 > shots[1] > 0 == shots[2] == shots[3]
    assert generator.asked[0].startswith(generator.asked[1].rpartition("<|user|>")[0])
    assert [BRIEF in text for text in generator.asked] == [True, True, True, False]
    assert generator.rows[0] < TEST.batch_rows


def test_a_model_that_can_read_no_prompt_has_no_rival(capsys):
    chat = Chat(word_tokenizer(["Double", *map(str, range(9))]), ChatSettings())
    problems = [Problem(f"Double {n}", str(2 * n)) for n in range(5)]
    found = chosen(Scripted(chat=chat), problems[:1], problems[1:])
    assert (found.prompt.name, found.prompt.instruction) == ("examples", "")
    assert chosen(Scripted(chat=chat, max_length=12), problems[:1], problems[1:]) is None
    assert "no rival prompt for exam" in capsys.readouterr().err


def conversation(system, *turns, **fields):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return Problem.from_messages([{"role": "system", "content": system}, *messages], **fields)


@pytest.mark.parametrize("family", ["qwen3", "gemma", "llama3", "gptoss"])
def test_examples_follow_a_conversations_own_system_prompt_in_any_template(family):
    examples = (
        conversation("Serve the shop.", "First?", solution="<think>Hm.</think>One."),
        conversation("Speak Latin.", "Second?", solution="Duo."),
    )
    problem = conversation("Serve the shop.", "Hello.", "Welcome.", "Third?", answer="3")
    generator = Scripted(chat=families.chat_of(family, "The recipe's."))
    [attempt] = RivalPrompt("both", BRIEF, examples).attempts(generator, [problem], TEST)
    [text] = generator.asked
    order = ["Serve the shop.", "First?", "One.", "Speak Latin.", "Second?", "Duo.", "Hello."]
    places = [text.index(words) for words in (*order, "Welcome.", f"Third?\n\n{BRIEF}")]
    assert places == sorted(places) and text.count("Serve") == 1 and "recipe" not in text
    assert (attempt.problem_id, attempt.question) == (problem.id, "Third?")


def test_a_grader_sees_the_problem_without_the_rivals_words():
    seen = []
    grading = Grading(lambda prompts, completions: seen.extend(prompts) or [1] * len(completions))
    prompt = RivalPrompt("both", BRIEF, (Problem("Shown?", solution="Yes."),))
    with using_grader(grading.grader):
        prompt.attempts(Scripted(), [Problem("Asked?", "")], TEST)
    assert "Asked?" in str(seen) and "Shown" not in str(seen) and BRIEF not in str(seen)


def test_an_example_episode_is_shown_as_the_model_would_have_played_it():
    call = {"function": {"name": "calculator", "arguments": {"expression": "6*7"}}}
    schema = {"name": "calculator", "description": "Adds.", "parameters": {"type": "object"}}
    world = {"environment": Environment(name="calculator").stored, "tools": stored_tools([schema])}
    example = Problem(
        "Six sevens?", "42", dialogue=(with_calls("", [call]), "42", "42.", ""), **world
    )
    chat, problem = families.chat_of("qwen2_5"), Problem("Two twos?", "4", **world)
    messages = RivalPrompt("examples", "", (example,)).messages(problem)
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "assistant", "user"]
    played = [*chat.encode_messages(example.messages, 4096, tools=example.tools).ids]
    for _, tokens in chat.turns(example.solution_turns, example.tools):
        played += tokens
    shown = chat.encode_messages(messages, 4096, tools=problem.tools).ids
    assert families.spelt(chat, shown).startswith(families.spelt(chat, played))


@pytest.mark.parametrize("dialogue", [("go", "total 2", "on", "total 4", "up", "total 6"), ()])
def test_episodes_are_played_after_demonstrations_or_else_after_the_models_own_wins(dialogue):
    train = [replace(games()[0], question=f"Round {n}.", dialogue=dialogue) for n in range(12)]
    generator = LocalGenerator(talker())
    test = Evaluation(max_new_tokens=24)
    rivals = Rivals(examples=2, brief=None, working=None, problems=6)
    [choice] = rivals.choose(generator, test, {"exam": games()}, [*train, *sums(0, 9)]).values()
    assert len(choice.prompt.examples) == 2
    for example in choice.prompt.examples:
        assert len(example.dialogue) == 6 and example.dialogue == (dialogue or example.dialogue)
        assert sum(map(len, map(str.strip, example.dialogue[::2]))) % 2 == 0  # which wins
    assert len(choice.prompt.messages(games()[0])) == 2 * 6 + 1
    attempts = choice.prompt.attempts(generator, games(), test)
    assert [attempt.problem_id for attempt in attempts] == [game.id for game in games()]
    assert max(len(attempt.dialogue) for attempt in attempts) == 6


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"examples": 0, "brief": None, "working": None, "labels": None}, "rivals: false"),
        ({"instructions": {"brief": "Be short."}}, "'brief' is taken"),
        ({"instructions": {"mine": " "}}, "instructions.mine"),
        ({"instructions": ["Be short."]}, "must be a map"),
        ({"example": 3}, "Did you mean 'examples'"),
    ],
)
def test_mistakes_are_named(keys, cause):
    with pytest.raises(ReflectoryError, match=cause):
        parse(Rivals, keys, "rivals", "params.yaml")


def test_examples_that_would_fill_a_pass_are_not_read_again_for_each_problem(monkeypatch):
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 100)
    prompt = RivalPrompt("examples", "", tuple(replace(p, solution=p.answer) for p in sums(0, 20)))
    model, read = talker(), []
    shared = len(model.chat.encode_messages(prompt.messages(Problem("D")), 4096))
    embed = model.network.get_input_embeddings()
    with embed.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        prompt.attempts(LocalGenerator(model), sums(50, 8), Evaluation(max_new_tokens=1))
    assert 100 < shared < sum(read) < 2 * shared
