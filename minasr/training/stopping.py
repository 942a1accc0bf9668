"""Ctrl-C and SIGTERM as a request, which the loop answers between steps by saving and leaving."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from minasr.utils import log


@dataclass
class StopRequest:
    signal_number: int = 0

    def __call__(self) -> bool:
        return bool(self.signal_number)

    def leave(self) -> NoReturn:
        """End as the signal would have, had it not been held back."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, frame: Any) -> None:
        if request.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number
        log.warning("Stopping after this step, to save. Ctrl-C again stops at once.")

    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield request
        return
    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
