"""Errors that users see as a message and an exit status, never as a traceback."""


class HpdError(Exception):
    """Its text names the cause and the remedy."""

    exit_status = 2


class Refusal(HpdError):
    """The request was not carried out, and nothing changed."""


class TemporaryRefusal(Refusal):
    """The daemon cannot start, but may later, as when its disk has room or Ray has started."""

    exit_status = 1  # after which systemd tries again


class AlreadyRunning(Refusal):
    """Another daemon has the home."""


class NoDaemon(HpdError):
    """No daemon answers for this home."""

    exit_status = 3


class Unanswered(NoDaemon):
    """A daemon is there, but it is stuck or belongs to another user."""
