"""Taking keys and passwords out of text that is about to be printed or sent to MLflow."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from urllib.parse import unquote

from reflectory.errors import ReflectoryError
from reflectory.redaction import without_secret
from reflectory.workspace.config.params import read_params

HIDDEN = "[hidden]"
_SECRET_VARIABLE = re.compile(r"(^|_)(API)?(KEY|TOKEN|SECRET|PASSWORD)(_\d+)?$", re.I)
# Params have harmless keys such as `eos_token` and `answer_key`.
_SECRET_PARAM = re.compile(
    r"(^|[_-])((api|access|auth|secret)[_-]?(key|token)|secret|password|authorization)$"
    r"|^(key|token)$",
    re.I,
)
_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)")
_SIGNED = re.compile(
    r"""([?&;][\w.-]*(?:key|token|secret|password|pwd|sig|signature)=)[^&;\s'"]+""", re.I
)


def scrubbed(text: str) -> str:
    """Without the secrets that this process was given, or any that an address holds."""
    for secret in _known_secrets():
        text = without_secret(text, secret)
    return _SIGNED.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, text))


def scrubbed_param(key: str, value: object) -> str:
    is_secret = isinstance(value, str) and _SECRET_PARAM.search(key.rpartition(".")[2])
    return HIDDEN if is_secret else scrubbed(str(value))


def about_the_store(error: BaseException, uri: str) -> str:
    """The error's first line. A password that was not escaped is cut up as a host and a path."""
    text = str(error).strip().partition("\n")[0] or type(error).__name__
    password = uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
    parts = re.split("[@/?#:]", password)
    for piece in filter(None, (password, unquote(password), *parts)):
        text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", HIDDEN, text, flags=re.I)
    return scrubbed(text)[:400]


@cache
def _known_secrets() -> list[str]:
    variables = set(filter(_SECRET_VARIABLE.search, os.environ))
    secrets = set[str]()
    with suppress(ReflectoryError, OSError):
        for key, value in _texts(read_params()):
            if key == "key_variable":
                variables.add(value)
            elif _SECRET_PARAM.search(key):
                secrets.add(value)
    secrets |= {os.environ.get(name, "").strip() for name in variables}
    return sorted(filter(None, secrets), key=len, reverse=True)  # one may hold another


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(inner, str(name))
