"""Ctrl-C and SIGTERM as a request, which the loop answers between steps by saving and leaving."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from minasr.utils import log

caller_always_continues = ContextVar("caller_always_continues", default=False)  # as the command line does


@dataclass
class StopRequest:
    signal_number: int = 0
    displaced: dict[int, Any] = field(default_factory=dict)  # the handlers that ours has taken the place of

    def __call__(self) -> bool:
        return bool(self.signal_number)

    def note(self, number: int, frame: Any) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        log.warning("Stopping after this step, to save. Ctrl-C again stops at once.")

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():  # only that one may handle signals
            self.displaced = {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM)}

    def release(self) -> None:
        while self.displaced:
            signal.signal(*self.displaced.popitem())

    @contextmanager
    def released(self) -> Iterator[None]:
        """While the caller of `train` has control, signals are its own: it may never ask for another step."""
        if not caller_always_continues.get():
            self.release()
        yield
        if not self.displaced:
            self.hold()

    def leave(self) -> NoReturn:
        """End as the signal would have, had it not been held back."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    request.hold()
    try:
        yield request
    finally:
        request.release()
    if request():  # it came as the last step was being saved
        request.leave()
