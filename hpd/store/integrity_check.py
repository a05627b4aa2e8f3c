"""Checks a large database while the daemon is already at work, as reading it all takes a while."""

import contextlib
import logging
import threading

from hpd.protocol.errors import Refusal
from hpd.store import schema

log = logging.getLogger(__name__)

_DELAY = 1.0  # seconds, which leaves the cores to the start
_STEPS_BETWEEN_LOOKS = 1000


class LateCheck:
    def __init__(self, path: str) -> None:
        self._path = path
        self.finding: str | None = None
        self._is_done = False
        self.resume()

    def resume(self) -> None:
        """From the beginning, unless it has been through."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        if self._is_done or self._stop.wait(_DELAY):
            return
        try:
            with schema.reading(self._path) as db:
                db.set_progress_handler(self._stop.is_set, _STEPS_BETWEEN_LOOKS)
                self.finding = schema.find_damage(db)
        except Refusal as refusal:
            if not self._stop.is_set():
                log.warning("the database could not be checked: %s", refusal)
            return
        self._is_done = True
        if self.finding is None:
            log.info("the database has been checked, and is sound")
            return
        with contextlib.suppress(OSError):
            open(schema.suspicion(self._path), "wb").close()
        log.critical(
            "%s is damaged (%s), so nothing more is written to it. See: hpd doctor",
            self._path,
            self.finding,
        )
