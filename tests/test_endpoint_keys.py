"""An endpoint's API key reaches its server, and nothing else."""

import codecs
import re
from base64 import b32encode, b64encode
from urllib.parse import quote

import pytest
from pydantic import ValidationError
from stand_in import completion, question_of, serving

from reflectory import endpoints
from reflectory.endpoints import Endpoint, calling, refusals
from reflectory.errors import ReflectoryError
from reflectory.redaction import without_secret
from reflectory.storage import read_json

KEY = "made-up-key-for-this-test"


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    monkeypatch.setenv(endpoints.REPLIES, str(tmp_path / "replies"))
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    calling.REFUSED_FIELDS.clear()
    refusals.refusals_of.cache_clear()


def test_the_key_is_sent_and_appears_nowhere_else(monkeypatch, tmp_path):
    def echo(request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        return completion(KEY) if question_of(request) == "fine" else (401, KEY.encode(), {})

    with serving(echo) as url:
        endpoint = Endpoint(url=url, name="m", key_variable="TEST_KEY")
        with pytest.raises(ReflectoryError, match="Set TEST_KEY"):
            endpoint.write(["fine"])
        monkeypatch.setenv("TEST_KEY", KEY)
        assert endpoint.write(["fine"])[0].text == "[key]"
        with pytest.raises(ReflectoryError, match="401") as refusal:
            endpoint.write(["other"])
    [kept] = tmp_path.rglob("*.json")
    assert KEY not in f"{refusal.value} {endpoint!r} {kept.read_text()}"


@pytest.mark.parametrize("key_variable", [None, "TEST_KEY"])
def test_what_the_environment_holds_for_openai_reaches_no_other_server(key_variable, monkeypatch):
    seen, strayed = [], []
    with (
        serving(lambda request: seen.append(request.headers) or completion("4")) as url,
        serving(strayed.append) as other,
    ):
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\nX-Team: private")
        monkeypatch.setenv("OPENAI_BASE_URL", other)
        monkeypatch.setenv("TEST_KEY", KEY)
        Endpoint(url=url, name="m", key_variable=key_variable).write(["?"])
    [headers] = seen
    assert headers["Authorization"] == (key_variable and f"Bearer {KEY}")
    assert "private" not in str(headers) and "stainless" not in str(headers).lower()
    assert not strayed


def test_a_redirect_is_not_followed():
    strayed = []
    with (
        serving(strayed.append) as other,
        serving(lambda _: (307, b"", {"Location": other})) as url,
        pytest.raises(ReflectoryError, match="status 307"),
    ):
        Endpoint(url=url, name="m").write(["?"])
    assert not strayed


SECRET = "sk-Qx7/ab+Zt9w3KpL0/mN5vR8yD2hJ6fG4cB1e="
SPELLINGS = {
    "as it is": lambda key: key,
    "json": lambda key: key.replace("/", "\\/"),
    "unicode": lambda key: "".join(f"\\u{ord(c):04x}" for c in key),
    "in a url": lambda key: f"https://example.org/?key={quote(key, safe='')}",
    "quoted twice": lambda key: quote("".join(f"%{ord(c):02X}" for c in key)),
    "html": lambda key: "".join(f"&#{ord(c)};" for c in key),
    "base64": lambda key: b64encode(f"Bearer {key}".encode()).decode(),
    "hex": lambda key: key.encode().hex(),
    "its start": lambda key: key[:14] + "...",
}
ODD_SPELLINGS = {
    "masked": lambda key: f"{key[:6]}****{key[-4:]}",
    "backwards": lambda key: key[::-1],
    "rot13": lambda key: codecs.encode(key, "rot13"),
    "base32": lambda key: b32encode(key.encode()).decode(),
    "spaced": " ".join,
    "bytes": lambda key: str(list(key.encode())),
    "in fours": lambda key: " ".join(key[n : n + 4] for n in range(0, len(key), 4)),
    "wide": lambda key: "".join(chr(ord(c) + 0xFEE0) for c in key),
}


@pytest.mark.parametrize("spelling", SPELLINGS | ODD_SPELLINGS)
def test_no_spelling_of_the_key_is_in_an_error(spelling, monkeypatch):
    monkeypatch.setenv("TEST_KEY", SECRET)
    said = f"Wrong key provided: {(SPELLINGS | ODD_SPELLINGS)[spelling](SECRET)} Please check."
    for fault in [
        (401, {"error": {"message": said}}, {}),
        (400, f"<p>{said}</p>".encode(), {}),
        (503, said.encode(), {}),
        (200, {"error": said}, {}),
        completion("", refusal=said),
    ]:
        with serving(lambda _, fault=fault: fault) as url, pytest.raises(ReflectoryError) as raised:
            Endpoint(url=url, name="m", key_variable="TEST_KEY", retries=0).write(["?"])
        assert re.search(r"'Wrong key provided:( \[…\])+ Please check.'", str(raised.value))
        error = raised.value
        while error := error.__context__:
            assert str(error) in str(raised.value)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_usual_spelling_of_the_key_is_in_a_reply(spelling, monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_KEY", SECRET)
    with serving(
        lambda _: completion(f"With {SPELLINGS[spelling](SECRET)} it is 12345678.")
    ) as url:
        [reply] = Endpoint(url=url, name="m", key_variable="TEST_KEY").write(["?"])
    [kept] = tmp_path.rglob("*.json")
    assert reply.text == read_json(kept)["text"] == "With [key] it is 12345678."


@pytest.mark.parametrize(
    "key", ["EMPTY", "anything", "sk-no-key-required", "sk-1234567890", "sk-" + "1" * 48]
)
def test_a_placeholder_for_a_key_spoils_no_reply(key):
    reply = "EMPTY or anything: no key is required for 12345678 or 1234567890. "
    reply += f"A ninth is {1 / 9}."
    assert without_secret(reply, key) == reply


def test_a_key_that_is_also_in_params_is_refused(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    for place in ({"url": f"http://localhost/{KEY}/v1"}, {"extra": {"api_key": KEY}}):
        given = {"url": "http://localhost/v1", "name": "m", "key_variable": "TEST_KEY", **place}
        with pytest.raises(ReflectoryError, match="Take it out") as raised:
            Endpoint(**given).key()
        assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "wrong",
    [{"key_variable": KEY}, {"url": f"http://me:{KEY}@localhost/v1"}, {"url": "localhost:8000"}],
)
def test_a_key_has_no_place_in_params(wrong):
    with pytest.raises(ValidationError):
        Endpoint(**{"url": "http://localhost/v1", "name": "m", **wrong})
