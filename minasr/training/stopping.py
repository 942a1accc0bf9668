"""Ctrl-C and SIGTERM as a request, which the loop answers between steps by saving and exiting."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from minasr.utils import log

# The command line sets this. It always asks for the next report, so our signal handlers can stay in place.
caller_always_continues = ContextVar("caller_always_continues", default=False)


@dataclass
class StopRequest:
    """A context manager that catches the signals. Call it to ask whether one has come."""

    signal_number: int = 0
    previous_handlers: dict[int, Any] = field(default_factory=dict)

    def __enter__(self) -> "StopRequest":
        self.hold()
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self.release()
        if self.signal_number and not error_type:  # it came as the last step was being saved
            self.exit()

    def __call__(self) -> bool:
        return bool(self.signal_number)

    def handle(self, number: int, frame: Any) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        log.warning("Stopping after this step, to save. Ctrl-C again stops at once.")

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():  # only that one may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self.previous_handlers[number] = signal.signal(number, self.handle)

    def release(self) -> None:
        while self.previous_handlers:
            signal.signal(*self.previous_handlers.popitem())

    @contextmanager
    def released(self) -> Iterator[None]:
        """While the caller of `train` has control, signals are its own: it may never ask for another step."""
        if not caller_always_continues.get():
            self.release()
        yield
        if not self.previous_handlers:
            self.hold()

    def exit(self) -> NoReturn:
        """End as the signal would have, had it not been held back."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)
