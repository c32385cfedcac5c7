"""The pages that are open, so that a server that ends can give each its last word."""

import threading
import time

LONGEST_WAIT = 10  # that a hidden page may ask for, in seconds
_BETWEEN_REQUESTS = 5  # seconds, after which a page is taken to be closed
_MOST_PAGES = 100


class Viewers:
    """Browsers hold back the timers of a hidden page, so it waits here instead."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._expected: dict[str, float] = {}  # until when, by page
        self._is_closing = False

    def admit(self, page: str, wait: float) -> bool:
        """Waits for so long, or until the server ends. Returns whether it is ending."""
        with self._changed:
            self._expected.pop(page, None)
            if page:
                self._expected[page] = time.monotonic() + wait + _BETWEEN_REQUESTS
            if len(self._expected) > _MOST_PAGES:
                del self._expected[next(iter(self._expected))]
            return self._changed.wait_for(lambda: self._is_closing, wait)

    def dismiss(self, page: str) -> None:
        """It has had its last answer."""
        with self._changed:
            self._expected.pop(page, None)
            self._changed.notify_all()

    def see_off(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
            left = max(self._expected.values(), default=0) - time.monotonic()
            self._changed.wait_for(self._have_gone, min(left, _BETWEEN_REQUESTS))

    def _have_gone(self) -> bool:
        return max(self._expected.values(), default=0) < time.monotonic()
