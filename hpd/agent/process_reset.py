"""Resets what this process has inherited, so that trials don't depend on how it was started."""

import os
import resource
import signal


def reset_process_state() -> None:
    os.umask(0o077)
    os.chdir("/")
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup; trials would inherit it
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # trials get their submitter's
