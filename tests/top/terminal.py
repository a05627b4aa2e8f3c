"""A pseudo-terminal with an emulated screen, in which the real `hpctl top` runs."""

import contextlib
import fcntl
import os
import signal
import struct
import termios
import threading

import pyte

from tests.support.bench import until

KEYS = {
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "home": "\x1b[H",
    "end": "\x1b[F",
    "enter": "\r",
    "tab": "\t",
    "escape": "\x1b[27u",  # unlike a bare ESC, it can't run together with the next key
}


class Terminal:
    def __init__(self, bench, *arguments, size=(140, 40), env=None):
        self.screen = pyte.Screen(*size)
        self.received = b""
        self._lock = threading.Lock()
        self._fd, theirs = os.openpty()
        self._set_size(*size)
        for name in ("NO_COLOR", "COLUMNS", "LINES"):
            bench.env.pop(name, None)
        env = {"TERM": "xterm-256color", "LANG": "C.UTF-8", **(env or {})}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self.process = bench.spawn(
            "hpctl", "top", *arguments, env=env, start_new_session=True, **streams
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._fd)

    @property
    def text(self):
        with self._lock:
            rows = [self.screen.buffer[y] for y in range(self.screen.lines)]
            columns = range(self.screen.columns)
            return "\n".join("".join(row[x].data for x in columns).rstrip() for row in rows)

    def picture(self, render):
        with self._lock:
            return render(self.screen)

    def press(self, *keys):
        for key in keys:
            os.write(self._fd, KEYS.get(key, key).encode())

    def click(self, x, y):
        self.press(*(f"\x1b[<0;{x + 1};{y + 1}{end}" for end in "Mm"))

    def shows(self, *texts, without=()):
        """Waits until the screen has all of these at once, and returns it."""

        def look():
            text = self.text
            is_there = all(x in text for x in texts) and not any(x in text for x in without)
            return text if is_there else None

        try:
            return until(look, 30)
        except AssertionError:
            raise AssertionError(f"wanted {texts} without {without} in:\n{self.text}") from None

    def resize(self, columns, lines):
        with self._lock:
            self.screen.resize(lines, columns)
        self._set_size(columns, lines)
        self.process.send_signal(signal.SIGWINCH)

    def quit(self):
        self.press("q")
        status = self.process.wait(30)
        self._reader.join()
        return status

    def _set_size(self, columns, lines):
        fcntl.ioctl(self._fd, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def _read(self):
        stream = pyte.ByteStream(self.screen)
        with contextlib.suppress(OSError):  # once the other end has closed
            while data := os.read(self._fd, 65536):
                with self._lock:
                    self.received += data
                    stream.feed(data)
