"""One line for each thing that happens, written by a thread so that a blocked pipe stops no mail.

The standard `logging` costs more for each line than the rest of a delivery's bookkeeping, so it only
feeds this module with what libraries have to say.
"""

import logging
import os
import re
import threading
import time
import traceback
from collections import deque
from typing import Final, TextIO

import msgspec

from relay.core.units import format_time

_MOST_WAITING: Final = 50_000
_GATHER: Final = 0.02  # Seconds of lines that share one write.
_LEVELS: Final = ("debug", "info", "warning", "error")
_is_bare_word: Final = re.compile(r"[!#-<>-\[\]-~]+").fullmatch

_Line = tuple[float, str, str, dict[str, object]]


def _as_text(stamp: str, level: str, event: str, fields: dict[str, object]) -> str:
    line = f"{stamp} {level:5} {event}"
    for name, value in fields.items():
        if value is not None and value != "":
            is_bare = type(value) is int or _is_bare_word(value := str(value))
            line += f" {name}={value}" if is_bare else f" {name}={value!r}"
    return line


def _as_json(stamp: str, level: str, event: str, fields: dict[str, object]) -> str:
    record = {"time": stamp, "level": level, "event": event, **fields}
    try:
        return msgspec.json.encode(record, enc_hook=str).decode()
    except UnicodeError:  # A client's undecodable bytes.
        return msgspec.json.encode({name: ascii(value)[1:-1] for name, value in record.items()}).decode()


class Log:
    def __init__(self) -> None:
        self._waiting: deque[_Line] = deque()
        self._dropped = 0
        self._wake = threading.Event()
        self._is_asleep = True  # The thread has yet to be woken for the next line.
        self._writing = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stream: TextIO | None = None
        self._render = _as_text
        self._levels = frozenset(_LEVELS[1:])

    def configure(self, style: str = "text", level: str = "info", stream: TextIO | None = None) -> None:
        """Without a stream, lines go to standard error."""
        self._render = _as_json if style == "json" else _as_text
        self._levels = frozenset(_LEVELS[_LEVELS.index(level) :])
        self._stream = stream

    def adopt_libraries(self) -> None:
        logging.basicConfig(handlers=[_Forward()], level=logging.WARNING, force=True)

    def debug(self, event: str, **fields: object) -> None:
        self._add("debug", event, fields)

    def info(self, event: str, **fields: object) -> None:
        self._add("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._add("warning", event, fields)

    def error(self, event: str, **fields: object) -> None:
        self._add("error", event, fields)

    def bug(self, event: str, error: BaseException, **fields: object) -> None:
        """An exception that nothing expected, with its traceback."""
        self.error(
            event, **fields, error=repr(error), traceback="".join(traceback.format_tb(error.__traceback__))
        )

    def flush(self, seconds: float = 2.0) -> None:
        """Wait for the lines so far, but not for a reader that has stopped reading."""
        last = threading.Thread(target=self._write, daemon=True)
        last.start()
        last.join(seconds)

    def _add(self, level: str, event: str, fields: dict[str, object]) -> None:
        if level not in self._levels:
            return
        if len(self._waiting) >= _MOST_WAITING:
            self._dropped += 1
            return
        self._waiting.append((time.time(), level, event, fields))
        if self._is_asleep:
            self._is_asleep = False
            self._wake.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="log", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while self._wake.wait():
            time.sleep(_GATHER)
            self._wake.clear()
            self._is_asleep = True
            self._write()

    def _write(self) -> None:
        with self._writing:
            if self._dropped:
                self._waiting.append((time.time(), "error", "log.dropped", {"lines": self._dropped}))
                self._dropped = 0
            lines, second, prefix = [], 0, ""
            for _ in range(len(self._waiting)):
                when, level, event, fields = self._waiting.popleft()
                if int(when) != second:
                    second = int(when)
                    prefix = format_time(second)[:-4]
                lines.append(self._render(f"{prefix}{int(when % 1 * 1000):03}Z", level, event, fields))
            if lines:
                try:
                    self._emit("\n".join(lines) + "\n")
                except (OSError, ValueError):
                    self._dropped += len(lines)

    def _emit(self, text: str) -> None:
        if self._stream:
            self._stream.write(text)
            self._stream.flush()
            return
        # Not through sys.stderr: blocked there, we would hold a lock that the interpreter needs to exit.
        data = memoryview(text.encode(errors="backslashreplace"))
        while data:
            data = data[os.write(2, data) :]


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            log.bug(record.name, record.exc_info[1], message=record.getMessage())
        else:
            log.warning(record.name, message=record.getMessage())


log: Final = Log()
