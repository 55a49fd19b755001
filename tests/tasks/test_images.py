"""Rows with images, however they were saved, and the tools and scenes that are built on them."""

import base64
import csv
import io
import json
import re
import struct
import zlib
from collections import Counter

import numpy as np
import polars as pl
import pytest
import seeing
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from stand_in import completion, serving

import reflectory
from reflectory.endpoints import Conversation, Endpoint
from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.images.pictures import picture
from reflectory.images.references import Reference, images_in, without_images
from reflectory.tables import read_table, write_table
from reflectory.tasks.data.curation import DataSettings, curate
from reflectory.tasks.data.decontamination import TestProblems, near_duplicate_groups
from reflectory.tasks.data.splits import read_benchmarks, read_split
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.environments.tools import Toolbox
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.files import DataFiles
from reflectory.tasks.synthetic.scenes import COLOURS, Scenes

Q = "How many hens are in the yard?"


def saved(image, kind="PNG", **options):
    image.save(written := io.BytesIO(), kind, **options)
    return written.getvalue()


HEN, FOX = saved(seeing.picture(1)), saved(seeing.picture(2))
SPELT = base64.b64encode(HEN).decode()


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my photos").mkdir()
    for name, content in {"hen.png": HEN, "fox.png": FOX, "my photos/höna 1.png": HEN}.items():
        (tmp_path / name).write_bytes(content)

    def read(*rows, **settings):
        lines = (json.dumps({"answer": "3"} | row) for row in rows)
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        return DataFiles(file=str(tmp_path / "rows.jsonl"), **settings).entries()

    return read


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": Q, "image": "hen.png"},
        {"question": Q, "Image Path": " ./hen.png"},
        {"question": Q, "file_name": "hen.png"},
        {"question": Q, "photo": "my photos\\höna 1.png"},
        {"question": Q, "image": "hen.png", "image_id": 4711, "image_url": "https://a.example/h"},
        {"question": Q, "image": "hen.png", "solution_image": "fox.png"},
        {"question": Q, "image": "gone.png", "decoded_image": SPELT},
        {"question": Q, "images": [{"bytes": None, "path": "hen.png"}]},
        {"question": Q, "images": '["hen.png"]'},
        {"question": Q, "image": f"data:image/png;base64,{SPELT}"},
        {"question": f"<image>\n{Q}", "images": ["hen.png"]},
        {"question": f"<image 1>\n{Q}", "image_1": "hen.png", "image_2": None},
        {"prompt": user({"type": "image"}, Q), "images": ["hen.png"]},
        {"prompt": user({"type": "image", "text": None}, Q), "image": "hen.png"},
        {"prompt": user({"type": "image", "image": "hen.png"}, Q)},
        {"prompt": json.dumps(user({"type": "image", "path": "hen.png"}, Q))},
        {
            "messages": user(
                {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{SPELT}"}}, Q
            )
        },
        {"messages": user({"type": "image", "source": {"type": "base64", "data": SPELT}}, Q)},
        {"messages": [{"role": "user", "content": Q, "images": [SPELT]}]},
        {"conversations": [{"from": "human", "value": f"<image>\n{Q}"}], "image": "hen.png"},
    ],
)
def test_each_usual_layout_gives_the_same_problem(row, read, capsys):
    [entry] = read(row)
    assert (entry.fault, entry.question) == (None, f"{reflectory.image(HEN)}\n{Q}")
    assert "dropped" not in capsys.readouterr().err


def test_tables_and_rows_in_memory_give_it_too(read, tmp_path):
    from datasets import Dataset
    from datasets import Image as Column

    expected = f"{reflectory.image(HEN)}\n{Q}"
    rows = [{"question": Q, "answer": "3", "image": {"bytes": HEN, "path": "elsewhere.png"}}]
    pl.DataFrame(rows).write_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Question", "Answer", "Image"], [Q, 3, "hen.png"]]
        )
    for source in (tmp_path / "rows.parquet", tmp_path / "rows.csv", rows):
        assert [problem.question for problem in reflectory.load_problems(source)] == [expected]
    decoded = Dataset.from_list(rows).cast_column("image", Column())
    for source in (decoded, [{"prompt": Q, "answer": 3, "images": [seeing.picture(1)]}]):
        [problem] = reflectory.load_problems(source)
        assert without_images(problem.question) == Q
        assert picture(*problem.images).tobytes() == seeing.picture(1).tobytes()


def test_several_images_go_to_their_marks(read, tmp_path):
    hen, fox = reflectory.image(HEN), reflectory.image(FOX)
    turns = [("user", "<image>What?"), ("assistant", "A hen."), ("user", "And <image>?")]
    numbered, plain, chat, short = read(
        {"question": "Is <image 2> in <image 1>?", "image_2": "fox.png", "image_1": "hen.png"},
        {"question": Q, "images": ["hen.png", "fox.png"]},
        {
            "messages": [{"role": r, "content": c} for r, c in turns],
            "images": ["hen.png", "fox.png"],
        },
        {"question": "<image> or <image>?", "images": ["hen.png"]},
    )
    assert numbered.question == f"Is {fox} in {hen}?"
    assert plain.question == f"{hen}\n{fox}\n{Q}"
    assert (images_in(chat.earlier), chat.question) == ([hen], f"And {fox}?")
    assert short.fault == "missing_image"
    named = {"columns": {"images": "scan"}, "image_folder": str(tmp_path / "my photos")}
    assert read({"question": Q, "scan": "höna 1.png"}, **named)[0].question == f"{hen}\n{Q}"
    assert read({"question": Q, "image": "hen.png"}, columns={"ignore": "image"})[0].question == Q


def claiming(width, height):
    """A PNG of a few bytes whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + HEN[24:29]
    return HEN[:12] + header + struct.pack(">I", zlib.crc32(header)) + HEN[33:]


def paged(kind):
    return saved(seeing.picture(1), kind, save_all=True, append_images=[seeing.picture(2)])


def test_a_phones_photo_with_a_second_frame_is_one_image():
    assert picture(reflectory.image(paged("MPO"))).size == seeing.picture(1).size


@pytest.mark.parametrize(
    ("content", "fault", "cause"),
    [
        (None, "missing_image", "No such file"),
        (b"", "broken_image", "format"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "broken_image", "format"),
        (HEN[:200], "broken_image", "damaged"),
        (claiming(9000, 9000), "image_too_large", "9,000 by 9,000"),
        (claiming(90000, 90000), "image_too_large", "pixels"),
        (claiming(2000, 2), "image_too_large", "too thin"),
        *((paged(kind), "several_frames", "several pages") for kind in ("TIFF", "GIF", "PNG")),
    ],
    ids=range(10),
)
def test_a_bad_image_drops_its_row_and_says_which_and_why(
    content, fault, cause, read, tmp_path, capsys
):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    good, bad = read({"question": Q, "image": "hen.png"}, {"question": Q, "image": "bad.png"})
    assert (good.fault, bad.fault) == (None, fault)
    assert re.search(f"rows.jsonl: line 2 is dropped .*{cause}", capsys.readouterr().err)


def test_an_address_is_never_fetched(read):
    asked = []
    with serving(lambda request: asked.append(request) or (200, HEN, {})) as url:
        assert read({"question": Q, "image": f"{url}/hen.png"})[0].fault == "missing_image"
    assert not asked


def test_an_image_is_shown_as_a_viewer_shows_it():
    upright, exif = seeing.picture(1, (8, 4)), Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    sideways = saved(upright.rotate(90, expand=True), exif=exif)
    assert picture(reflectory.image(sideways)).tobytes() == upright.tobytes()
    assert (
        picture(reflectory.image(saved(Image.new("RGBA", (4, 4))))).getpixel((0, 0)) == (255,) * 3
    )
    deep = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))
    assert picture(reflectory.image(saved(deep))).getpixel((0, 0)) == (100,) * 3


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


def test_a_table_takes_along_the_images_that_only_this_machine_has(tmp_path, monkeypatch):
    problem = Problem("Look.", dialogue=("look", seeing.image(41)))
    write_table(tmp_path / "traces" / "some.parquet", Problem, [problem])
    monkeypatch.setenv(store.NEW_IMAGES, str(tmp_path / "empty"))
    with pytest.raises(ReflectoryError, match="dvc pull"):
        picture(problem.dialogue[1])
    [found] = read_table(tmp_path / "traces" / "some.parquet", Problem)
    assert picture(found.dialogue[1]).tobytes() == seeing.picture(41).tobytes()


def test_an_endpoint_is_sent_the_pixels_and_its_kept_replies_depend_on_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif, sent = Image.Exif(), []
    exif[0x010E] = "my home address"
    photo = reflectory.image(saved(seeing.picture(3), "JPEG", exif=exif, comment="my home address"))

    def answer(request):
        sent.append(request.body["messages"])
        return completion(f"reply {len(sent)}")

    def shown(part):
        return base64.b64decode(part["image_url"]["url"].partition(",")[2])

    asked = [f"{image}\n{Q}" for image in (reflectory.image(HEN), photo)]
    results = [{"role": "tool", "content": f"See {photo}", "tool_call_id": n} for n in "ab"]
    with serving(answer) as url:
        endpoint = Endpoint(url=url, name="seer", concurrency=1)
        assert [r.text for r in endpoint.write(asked)] == ["reply 1", "reply 2"]
        assert [r.text for r in endpoint.write(asked[::-1])] == ["reply 2", "reply 1"]
        endpoint.converse([Conversation(results)])
    image, text = sent[0][0]["content"]
    assert text == {"type": "text", "text": Q}
    assert Image.open(io.BytesIO(shown(image))).tobytes() == seeing.picture(1).tobytes()
    assert b"home" not in shown(sent[1][0]["content"][0])
    assert [message["role"] for message in sent[2]] == ["tool", "tool", "user"]
    assert len(sent[2][2]["content"]) == 2 and "<image:" not in json.dumps(sent)


def bank(size=(64, 64)):
    row = {"question": Q, "answer": "3", "image": seeing.picture(5, size)}
    [problem] = reflectory.load_problems([row], environment="image_bank")
    session = Session(problem)

    def call(name, **arguments):
        return session.step(json.dumps({"name": name, "arguments": arguments}))

    return call


def edges(*percent):
    return dict(zip(("left", "top", "right", "bottom"), percent, strict=True))


def test_a_zoom_into_a_zoom_is_one_crop_of_the_original():
    call = bank()
    assert call("zoom", image=1, **edges(50, 0, 100, 50)).observation.startswith("Image 2: ")
    [twice] = images_in(call("zoom", image=2, **edges(0, 50, 50, 100)).observation)
    [once] = images_in(call("zoom", image=1, **edges(50, 25, 75, 50)).observation)
    assert twice == once and Reference.of(once).box == (32, 16, 48, 32)
    expected = seeing.picture(5, (64, 64)).crop((32, 16, 48, 32)).resize((64, 64))
    assert picture(once).tobytes() == expected.tobytes()


@given(
    st.lists(st.sampled_from([90, 180, 270, "flip", (0, 0, 50, 50), (50, 0, 100, 50)]), max_size=4)
)
def test_any_series_of_tools_shows_what_doing_them_in_turn_would(series):
    call, expected = bank((64, 32)), seeing.picture(5, (64, 32))
    for number, tool in enumerate(["flip", *series], 1):
        if tool == "flip":
            result, expected = call("flip", image=number), expected.transpose(0)
        elif isinstance(tool, int):
            result = call("rotate", image=number, degrees=tool)
            expected = expected.rotate(-tool, expand=True)
        else:
            result = call("zoom", image=number, **edges(*tool))
            expected = expected.crop(
                [n * side // 100 for n, side in zip(tool, expected.size * 2, strict=True)]
            )
    found = picture(*images_in(result.observation))
    assert np.abs(np.int16(found) - np.int16(expected.resize(found.size))).mean() < 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"image": 2, **edges(0, 0, 9, 9)},
        {"image": 0, **edges(0, 0, 9, 9)},
        {"image": 1, **edges(9, 0, 9, 9)},
        {"image": 1, **edges(0, 0, 9, 101)},
    ],
)
def test_a_zoom_that_makes_no_sense_is_an_invalid_action(arguments):
    result = bank()("zoom", **arguments)
    assert result.invalid and not images_in(result.observation)


def test_a_sum_of_digits_is_that_of_the_only_two_shapes_that_the_question_names():
    scenes, random = Scenes(questions=("digit_sum",), most_shapes=10), np.random.default_rng(0)
    for _ in range(100):
        shapes, question, answer = scenes.posed("digit_sum", random)
        named = [shape for shape in shapes if f"the {shape.colour} {shape.kind}" in question]
        assert named == shapes[:2] and int(answer) == sum(shape.digit for shape in named)
    with pytest.raises(ValueError, match="two shapes"):
        Scenes(questions=("digit_sum",), fewest_shapes=1, most_shapes=1)


def test_the_answers_of_scenes_can_be_read_off_their_pixels():
    from scipy import ndimage

    scenes = Scenes(questions=("count", "leftmost"), most_shapes=10, pixels=128, digit_size=0)
    problems = scenes.generate(40, 0, False)
    assert problems == scenes.generate(40, 0, False)
    assert not {*problems} & {*scenes.generate(40, 0, True)}
    for count, leftmost in zip(problems[::2], problems[1::2], strict=True):
        drawn = (np.array(picture(*count.images)) != 255).any(-1)
        assert str(ndimage.label(drawn)[1]) == count.answer
        columns = np.array(picture(*leftmost.images)).transpose(1, 0, 2).reshape(-1, 3)
        first = columns[(columns != 255).any(-1)][0]
        assert f"#{bytes(first).hex()}" == COLOURS[leftmost.answer]


def test_shuffling_gives_every_problem_another_image_and_nothing_else():
    source = {"scenes": {"pixels": 32, "digit_size": 0}, "problems": 9}
    plain, shuffled = (
        reflectory.load_problems(**source, shuffle_images=on) for on in (False, True)
    )
    assert sorted(p.images for p in plain) == sorted(p.images for p in shuffled)
    for before, after in zip(plain, shuffled, strict=True):
        assert before.images != after.images and before.answer == after.answer
        assert without_images(before.question) == without_images(after.question)


def test_no_image_of_the_answer_is_shown_and_none_of_the_question_is_lost(read, capsys):
    both, hen = {"image_1": "hen.png", "image_2": "fox.png"}, reflectory.image(HEN)
    turns = [("user", "<image>Solve it."), ("assistant", "Like <image>, so 3.")]
    explained, edited, drawn, sides, options = read(
        {"question": "<image 1> Find x.", "explanation": "See <image 2>.", **both},
        {"question": Q, "gt_image": "fox.png", "input_image": "hen.png"},
        {"messages": [{"role": r, "content": c} for r, c in turns], "images": [*both.values()]},
        {"question": Q, "left_image": "hen.png", "right_image": "fox.png"},
        {"question": Q, "choices": ["hen.png", "fox.png"], "answer": "A"},
    )
    assert images_in(explained.question) == images_in(edited.question) == [hen]
    assert explained.solution is None and drawn.fault == options.fault == "not_text"
    said = capsys.readouterr().err
    assert sides.fault == "several_image_columns" and "right_image" in said
    assert said.count("'gt_image' are not shown") == 1


def test_a_reward_function_still_gets_the_rows_other_columns(read, tmp_path):
    read({"question": Q, "image": "hen.png", "image_width": 24})
    [problem] = reflectory.load_problems(tmp_path / "rows.jsonl")
    assert json.loads(problem.row)["image_width"] == 24


def test_rows_in_memory_lose_only_the_one_whose_image_is_bad(capsys):
    rows = [{"prompt": Q, "answer": 3, "docker_image": "python:3.11"}]
    rows += [{"prompt": Q, "answer": 3, "image": content} for content in (b"xx", HEN)]
    assert [len(problem.images) for problem in reflectory.load_problems(rows)] == [0, 1]
    assert "broken_image, first: problems[1]" in capsys.readouterr().err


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


@pytest.mark.parametrize("levels", [np.int32([[0, 30000, 60000]]), np.float32([[0, 0.5, 1]])])
def test_an_image_with_no_fixed_white_keeps_its_shades(levels):
    shown = np.array(picture(reflectory.image(saved(Image.fromarray(levels), "TIFF"))))
    assert shown[0, :, 0].tolist() == pytest.approx([0, 127, 255], abs=1)


def test_a_tool_may_return_an_image_among_texts():
    def look() -> list:
        return [{"type": "image", "image": seeing.picture(1)}, {"type": "text", "text": "A hen."}]

    assert Toolbox(look).step("look()").observation == f"{seeing.image(1)}\nA hen."
