"""Requests to one server. A request that a restart cuts off is sent again."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.redaction import ordinary_words

GENERATE = "/inference/v1/generate"  # takes and gives token ids
CONCURRENCY = 512  # requests of one process. vLLM batches them, and queues what does not fit.
MOST_TRIES = 5
# A request waits in vLLM's queue and then for its whole reply, so only a very long limit is safe.
REPLY_SECONDS = 12 * 3600
PATIENCE_SECONDS = 60  # for a server that somebody else runs to answer again


class Refused(ReflectoryError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """For a server at a URL, or behind a Unix socket. Threads may share it."""

    def __init__(self, address: str | Path) -> None:
        import httpx2  # here, so that training without a server does not need it

        self._unreachable = httpx2.TransportError
        is_socket, key = isinstance(address, Path), os.environ.get("VLLM_API_KEY", "").strip()
        self.title = "The vLLM server" if is_socket else f"The vLLM server at {address}"
        self._key = "" if is_socket else key
        # A connection that was kept would lead to a server that has since been replaced.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx2.Client(
            base_url="http://localhost" if is_socket else str(address),
            headers={"Authorization": f"Bearer {key}"} if self._key else {},
            transport=httpx2.HTTPTransport(uds=str(address) if is_socket else None, limits=limits),
            timeout=httpx2.Timeout(REPLY_SECONDS, connect=30),
        )

    def get(self, path: str) -> Any:
        return self._send("GET", path, None).json()

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return self._send("POST", path, body)

    def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        for _ in range(MOST_TRIES):
            answer: dict[str, Any] = self.post(GENERATE, body).json()
            if (reason := answer["choices"][0]["finish_reason"]) in ("stop", "length"):
                return answer
            time.sleep(2)  # a server that is shutting down aborts its requests
        raise ReflectoryError(f"{self.title} keeps ending a request with '{reason}'.")

    def is_healthy(self, path: str = "/health") -> bool:
        with suppress(self._unreachable):
            return self._http.get(path, timeout=10).is_success
        return False

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_healthy():
            if time.monotonic() > deadline:
                raise ReflectoryError(
                    f"{self.title} does not answer. Start it and run again: training resumes "
                    "from its last checkpoint."
                )
            time.sleep(1)

    def _send(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        for _ in range(MOST_TRIES):
            try:
                response = self._http.request(method, path, json=body)
            except self._unreachable as error:
                cause = repr(error)
            else:
                if response.is_success:
                    return response
                cause = ordinary_words(response.text[:2000], self._key)[:500]
                if not response.is_server_error:
                    message = f"{self.title} refused {path} ({response.status_code}): {cause}"
                    raise Refused(message, response.status_code)
            time.sleep(1)  # a server that is dying may still pass for healthy
            self.wait_until_healthy()
        raise ReflectoryError(f"{self.title} keeps failing at {path}: {cause}")
