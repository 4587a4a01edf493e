"""Waits for an object store that is briefly away. The stores' own clients give up within seconds."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")

RETRY_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 4.0
_BUSY = (408, 429, 500, 502, 503, 504)
# By name, since each store's client has classes of its own, and may not be installed.
_NO_ANSWER = frozenset(
    {"ClientConnectionError", "ClientPayloadError", "ConnectionError", "HTTPClientError", "TimeoutError"}
)

_logger = logging.getLogger("torch_dedup")


def through_outage(location: str, request: Callable[[], T]) -> T:
    """Repeats a request for as long as the store may yet come back. A refusal is raised at once."""
    deadline, attempt = time.monotonic() + RETRY_SECONDS, 0
    while True:
        try:
            return request()
        except Exception as error:
            if not _is_outage(error):
                raise
            if time.monotonic() >= deadline:
                raise ConnectionError(f"the store has not answered for {RETRY_SECONDS:g} s ({error})") from error
            if not attempt:
                _logger.warning("%s does not answer (%s). Trying for %g s.", location, error, RETRY_SECONDS)
        attempt += 1
        time.sleep(min(attempt / 4, _LONGEST_PAUSE_SECONDS))


def _is_outage(error: BaseException | None) -> bool:
    while error is not None:
        response = getattr(error, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, Mapping) else None
        if (status or getattr(error, "status", None) or getattr(error, "code", None)) in _BUSY:
            return True
        if any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__):
            return True
        error = error.__cause__
    return False
