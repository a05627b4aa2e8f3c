"""hpd.daemon.handlers calls this."""


def lend(runtime: str) -> None:
    """Does nothing, since `Runtimes` copies the bytecode with the sources."""
