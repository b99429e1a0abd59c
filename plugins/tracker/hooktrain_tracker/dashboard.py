"""An HTTP client that posts forms to a dashboard from a background thread."""

import queue
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TypedDict
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from core import UsageError

type Form = Mapping[str, object]

_ENDPOINT = "/api/metrics"
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_EXPONENT = 5


class DeliveryReport(TypedDict):
    """The numbers of sent and unsent forms, and the last error if any form is unsent."""

    sent: int
    unsent: int
    error: str | None


def parse_url(url: str) -> SplitResult:
    """Validate a dashboard URL, and derive the metrics endpoint from it.

    Args:
        url: The dashboard's URL, with or without the endpoint's path.

    Returns:
        The endpoint's URL.

    Raises:
        UsageError: `url` is not an HTTP or HTTPS URL, or has credentials, a query or a fragment.
    """
    if "@" in url:
        raise UsageError(
            "plugins.tracker.url must not contain a user name or password, because the config is saved with the run."
        )
    with suppress(ValueError, HTTPException):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not (parts.query or parts.fragment):
            # The constructor validates the host and the port without connecting.
            HTTPConnection(parts.hostname.encode("idna").decode(), parts.port or 0)
            base_path = parts.path.rstrip("/").removesuffix(_ENDPOINT)
            return parts._replace(path=quote(f"{base_path}{_ENDPOINT}/", "/%"))
    raise UsageError(f'plugins.tracker.url must be a URL such as http://HOST:PORT, without a query, got "{url}".')


class DashboardClient:
    """Posts forms in order from a background thread, so that the caller never blocks on the server.

    Args:
        url: The endpoint, as returned by `parse_url`.
        timeout: Seconds allowed for one request, and for draining the queue in `close`.
        retries: Number of retries after a connection error, a timeout, or status 429 or 5xx.
        queue_size: Maximum number of queued forms.
    """

    def __init__(self, url: SplitResult, timeout: float, retries: int, queue_size: int) -> None:
        self._url, self._timeout, self._retries, self._queue_size = url, timeout, retries, queue_size
        self._queue: queue.SimpleQueue[Form | None] = queue.SimpleQueue()
        self._submitted_count = self._sent_count = 0
        self._last_error: str | None = None
        self._closing, self._cancelled = threading.Event(), threading.Event()
        # A daemon thread, so that a server that responds very slowly cannot block the process from exiting.
        self._thread = threading.Thread(target=self._process_queue, name="tracker", daemon=True)
        self._thread.start()

    def enqueue_form(self, form: Form) -> None:
        """Queue `form` for sending. If the queue is full, drop it and count it as unsent."""
        self._submitted_count += 1
        if self._queue.qsize() < self._queue_size:
            self._queue.put(form)
        else:
            self._last_error = self._last_error or "the queue was full"

    def close(self) -> DeliveryReport:
        """Wait at most `timeout` seconds for the queue to drain, then cancel the remaining forms.

        Returns:
            The outcome of all forms passed to `enqueue_form`.
        """
        self._closing.set()
        self._queue.put(None)
        try:
            self._thread.join(self._timeout)
        finally:
            self._cancelled.set()
        sent_count = self._sent_count  # read once, because the thread may still be running
        error = None if sent_count == self._submitted_count else self._last_error or "the server was too slow"
        return {"sent": sent_count, "unsent": self._submitted_count - sent_count, "error": error}

    def _process_queue(self) -> None:
        while (form := self._queue.get()) is not None and not self._cancelled.is_set():
            if not self._send_with_retries(form) and self._closing.is_set():
                return  # `close` must not wait for an unavailable server

    def _send_with_retries(self, form: Form) -> bool:
        """Return whether the server is available. One that rejects `form` with a non-retryable status is."""
        for attempt in range(self._retries + 1):
            if attempt:
                self._closing.wait(_INITIAL_BACKOFF_SECONDS * 2 ** min(attempt - 1, _MAX_BACKOFF_EXPONENT))
            if self._cancelled.is_set():
                break
            try:
                status = self._send_request(form)
            except (OSError, HTTPException) as error:
                self._last_error = f"{type(error).__name__}: {error}"
                continue
            if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
                self._sent_count += 1
                return True
            self._last_error = f"HTTP status {status}"
            if status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS:
                return True
        return False

    def _send_request(self, form: Form) -> int:
        """Post `form`, and return the HTTP status."""
        # `http.client` follows no redirects and uses no proxies, so metrics reach only the configured host.
        connection_class = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        with closing(connection_class(self._url.netloc, timeout=self._timeout)) as connection:
            body = urlencode(form, errors="backslashreplace").encode()
            connection.request("POST", self._url.path, body, {"Content-Type": "application/x-www-form-urlencoded"})
            with connection.getresponse() as response:
                return response.status
