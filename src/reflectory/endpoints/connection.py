"""The HTTP layer under the `openai` client, which does the retrying and the back-off.

It adds what that client lacks for servers other than OpenAI's: a limit on a reply's size, faults
that arrive with status 200, and one Retry-After that holds back every thread.
"""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from reflectory.endpoints.replies import Unfinished, read_reply
from reflectory.errors import ReflectoryError
from reflectory.redaction import ordinary_words

MAX_REPLY_BYTES = 8_000_000
LONGEST_WAIT_SECONDS = 600  # the `openai` client alone would give up at two minutes
COMPLAINT_CHARACTERS = 300


class UnfinishedReply(httpx2.TransportError):
    """The server is up, but broke this reply off. The client retries any TransportError."""


class Connection(httpx2.Client):
    """A good response has its Reply in `extensions`. Any other has the server's reason as text."""

    def __init__(self, url: str, key: str, timeout_seconds: float) -> None:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(headers=headers, timeout=timeout_seconds, limits=httpx2.Limits())
        self.url, self._key, self._timeout_seconds = url, key, timeout_seconds
        self.stopping, self._quiet_until = threading.Event(), 0.0

    def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        while not self.stopping.wait(self._quiet_until - time.time()):
            if time.time() >= self._quiet_until:
                return self._interpret(request, *self._exchange(request))
        raise ReflectoryError("The run was stopped.")

    def shown(self, complaint: object) -> str:
        """All text from the server, other than a model's reply, must pass through here."""
        words = " ".join(str(complaint).split())[: 4 * COMPLAINT_CHARACTERS]
        return repr(ordinary_words(words, self._key)[:COMPLAINT_CHARACTERS])

    def _exchange(self, request: httpx2.Request) -> tuple[httpx2.Response, Any]:
        # The `openai` client's headers stay behind. They describe this machine, and hold whatever
        # OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like hold for some other server.
        bare = self.build_request("POST", request.url, content=request.content)
        body, deadline = bytearray(), time.monotonic() + self._timeout_seconds
        with closing(super().send(bare, stream=True, follow_redirects=False)) as response:
            for piece in response.iter_bytes():
                body += piece
                if len(body) > MAX_REPLY_BYTES:
                    raise ReflectoryError(
                        f"{self.url} sent a reply of over {MAX_REPLY_BYTES:,} bytes."
                    )
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the reply took too long")
        text = body.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            return response, json.loads(text)
        return response, re.sub(r"</?[a-zA-Z!][^<>]*>", " ", text)  # such as a proxy's error page

    def _interpret(
        self, request: httpx2.Request, response: httpx2.Response, content: Any
    ) -> httpx2.Response:
        status = _status_within(content) if response.is_success else response.status_code
        if status == 200:
            try:
                reply = read_reply(content)
            except Unfinished as why:
                raise UnfinishedReply(str(why)) from None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise httpx2.DecodingError(" ".join(_texts_in(content))) from None
            return httpx2.Response(200, request=request, extensions={"reply": reply})
        complaint, headers = " ".join(_texts_in(content)), {}
        if "Retry-After" in response.headers:
            if (wait := _seconds(response.headers["Retry-After"])) > LONGEST_WAIT_SECONDS:
                said = f"status {status}, {self.shown(complaint)}"
                raise ReflectoryError(f"{self.url} asks for a wait of {wait:,.0f} seconds: {said}.")
            self._quiet_until = max(self._quiet_until, time.time() + wait)
            headers = {"x-should-retry": "true"}
        content = complaint.encode(errors="replace")
        return httpx2.Response(status, headers=headers, content=content, request=request)


def _status_within(content: Any) -> int:
    """A gateway that has already sent status 200 can only report a fault in the body."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):
        error = content.get("error") or content["choices"][0]["error"]
        if 400 <= (code := int(error["code"])) < 600:
            return code
    return 200


def _texts_in(content: Any, depth: int = 8) -> Iterator[str]:
    """Servers put their reasons in different places."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list) and depth:
        for part in content.values() if isinstance(content, dict) else content:
            yield from _texts_in(part, depth - 1)


def _seconds(retry_after: str) -> float:
    """It is either a number of seconds or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
