"""Curation of problems with images: copies, test images and shuffled controls."""

import json
from collections import Counter

import pytest
import seeing
from PIL import Image, ImageDraw
from seeing import saved

import reflectory
from reflectory.errors import ReflectoryError
from reflectory.images.pictures import picture
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.decontamination import TestProblems, near_duplicate_groups
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.problems import Problem

Q = "How many hens are in the yard?"
HEN, FOX = saved(seeing.picture(1)), saved(seeing.picture(2))


def test_curation_tells_problems_apart_by_their_images_and_keeps_each_image_once(tmp_path):
    def rows(name, *asked):
        for seed, _ in asked:
            seeing.picture(seed).save(tmp_path / f"{seed}.png")
        lines = (json.dumps({"question": q, "image": f"{n}.png", "answer": n}) for n, q in asked)
        (tmp_path / name).write_text("\n".join(lines))
        return {"file": str(tmp_path / name)}

    other = "Which colour has the barn's door?"
    train = [(1, Q), (2, Q), (2, Q), (2, other), (3, Q), (3, f"Problem 7: {Q}"), (4, Q)]
    settings = DataSettings(
        train={"a": rows("a.jsonl", *train)}, test={"b": rows("b.jsonl", (3, Q), (5, Q))}
    )
    counts = curate(settings, out := tmp_path / "curated")
    assert Counter(counts) == Counter(
        {"train": 4, "test/b": 2}
        | {f"dropped/{why}": 1 for why in ("duplicate", "in_test_set", "near_test_problem")}
    )
    assert len([*(out / "images").glob("[0-9a-f]*")]) == 5 and not (out / "test/images").exists()
    for problem in (*read_split(out, "train"), *read_benchmarks(out)["b"]):
        assert picture(*problem.images).tobytes() == seeing.picture(int(problem.answer)).tobytes()


def test_only_the_same_image_makes_questions_copies():
    hen, fox = reflectory.image(HEN), reflectory.image(FOX)
    asked = [f"{hen}\n{Q}", f"{fox}\n{Q}", f"{hen}\n3. {Q}", Q]
    assert near_duplicate_groups(asked) == [0, 1, 0, 2]
    guard = TestProblems([Problem(asked[0])])
    assert [bool(guard.objection_to(Problem(one))) for one in asked] == [True, False, True, False]


def test_a_test_question_is_found_in_a_later_turn_and_among_further_images():
    hen, fox = reflectory.image(HEN), reflectory.image(FOX)
    assert reflectory.image(saved(seeing.picture(1), "BMP")) == seeing.image(1) == hen
    guard = TestProblems([Problem(f"{hen}\n{Q}")])

    def chat(image):
        turns = [("user", f"{image}\nDescribe the weather."), ("assistant", "Sunny."), ("user", Q)]
        return Problem.from_messages([{"role": role, "content": text} for role, text in turns])

    assert guard.objection_to(chat(hen)) and not guard.objection_to(chat(fox))
    assert guard.objection_to(Problem(f"{fox}\n{hen}\n{Q}"))
    assert TestProblems([Problem(f"{fox}\n{hen}\n{Q}")]).objection_to(Problem(f"{hen}\n{Q}"))


def photo(seed, size=(320, 240)):
    return seeing.picture(seed, (16, 12)).resize(size)


def page(text):
    image = Image.new("RGB", (400, 200), "white")
    ImageDraw.Draw(image).text((20, 80), text, "black", font_size=32)
    return image


@pytest.mark.parametrize("originals", [(photo(1), photo(2)), (page("17 + 25"), page("17 + 26"))])
@pytest.mark.parametrize(
    "changed",
    [
        lambda image: saved(image, "JPEG", quality=40),
        lambda image: saved(image, "WEBP"),
        lambda image: saved(image.reduce(2), "JPEG"),
        lambda image: image.resize((224, 224)),
        lambda image: image.resize((image.width * 2, image.height * 2), Image.Resampling.NEAREST),
    ],
)
def test_a_resized_or_recompressed_test_image_is_not_trained_on(originals, changed):
    tested = Problem(f"{reflectory.image(originals[0])}\n{Q}")
    guard, (copy, other) = TestProblems([tested]), map(reflectory.image, map(changed, originals))
    assert guard.objection_to(Problem(f"{copy}\n{Q}")) == ("near_test_problem", tested)
    assert not guard.objection_to(Problem(f"{other}\n{Q}"))
    assert not guard.objection_to(Problem(f"{copy}\nWhat colour is the barn?"))


@pytest.mark.parametrize("earlier", ["", '[{"role": "system", "content": "Name the animal."}]'])
def test_it_is_found_where_the_image_is_the_whole_question(earlier):
    tested, copy, other = (
        Problem(reflectory.image(image), earlier=earlier)
        for image in (photo(1), photo(1, (224, 168)), photo(2))
    )
    guard = TestProblems([tested])
    assert guard.objection_to(copy) == ("near_test_problem", tested)
    assert not guard.objection_to(other)


def photos(folder, seeds):
    for seed in seeds:
        photo(seed).save(folder / f"{seed}.png")
    rows = (json.dumps({"question": Q, "image": f"{n}.png", "answer": n}) for n in seeds)
    (file := folder / f"from_{seeds[0]}.jsonl").write_text("\n".join(rows))
    return {"file": str(file)}


def test_the_images_of_test_rows_that_are_not_asked_stay_for_later_checks(tmp_path):
    test = photos(tmp_path, range(5, 9)) | {"problems": 2}
    settings = DataSettings(train={"a": photos(tmp_path, range(2))}, test={"b": test})
    curate(settings, out := tmp_path / "curated")
    assert len([*(out / "images").glob("[0-9a-f]*")]) == 6


def test_a_shuffled_control_that_would_spoil_its_source_or_change_nothing_is_refused(tmp_path):
    real, shuffled = photos(tmp_path, range(4)), {"shuffle_images": True}
    with pytest.raises(ReflectoryError, match=r"train\.b shuffles images that data\.train\.a"):
        sources = {"a": real, "b": real | shuffled}
        curate(DataSettings(train=sources, held_out_problems=1), tmp_path / "curated")
    with pytest.raises(ReflectoryError, match="shuffle_images"):
        reflectory.load_problems(environment="crafting", problems=3, **shuffled)


def test_forms_that_differ_only_in_small_print_are_all_trained_on():
    def invoice(total):
        image = Image.new("RGB", (1200, 1600), "white")
        ImageDraw.Draw(image).text((900, 1400), f"Total: {total}", "black", font_size=18)
        return Problem(f"{reflectory.image(image)}\nWhat is the total?")

    guard = TestProblems(map(invoice, (158, 203)))
    assert not any(guard.objection_to(invoice(total)) for total in (168, 153, 208, 977))


def test_a_test_image_is_known_under_each_question_that_has_a_copy_of_it():
    large, small = (reflectory.image(photo(1, size)) for size in ((320, 240), (160, 120)))
    guard = TestProblems([Problem(f"{large}\n{Q}"), Problem(f"{small}\nWhat colour is the barn?")])
    assert guard.objection_to(Problem(f"{small}\n{Q}"))
    assert guard.objection_to(Problem(f"{large}\nWhat colour is the barn?"))
