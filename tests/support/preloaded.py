"""Runs `hpctl` or `hpd` in a fork of an interpreter that has already imported it.

Importing takes most of a command's time, and the tests run thousands of commands. A fork runs the
real `main` in a process of its own, with its own arguments, variables, directory and pipes.
"""

import atexit
import collections
import gc
import importlib
import os
import pickle
import pkgutil
import selectors
import socket
import subprocess
import sys

_idle_servers = collections.defaultdict(list)  # by program; each runs one command at a time


def run(command, cwd, env, server_env):
    """Like `subprocess.run` with text captured. A new server is started with `server_env`."""
    program = command[0]
    try:
        server = _idle_servers[program].pop()
    except IndexError:
        server = _start_server(program, server_env)
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    socket.send_fds(server, [b"."], writers)
    for writer in writers:
        os.close(writer)
    server.sendall(pickle.dumps((command, str(cwd), env)))
    out, err = _read_until_closed(readers)
    status = int(server.recv(16))
    _idle_servers[program].append(server)
    return subprocess.CompletedProcess(command, status, out, err)


def _start_server(program, env):
    """The server ends when the returned socket is closed."""
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.Popen(
            [sys.executable, "-P", __file__, program, str(theirs.fileno())],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return ours


def _read_until_closed(readers):
    chunks = {reader: [] for reader in readers}
    with selectors.DefaultSelector() as selector:
        for reader in readers:
            selector.register(reader, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                chunks[key.fd].append(os.read(key.fd, 2**16))
                if not chunks[key.fd][-1]:
                    selector.unregister(key.fd)
                    os.close(key.fd)
    texts = (b"".join(parts).decode(errors="replace") for parts in chunks.values())
    return [text.replace("\r\n", "\n").replace("\r", "\n") for text in texts]


def _import_main(program):
    if program == "hpd":
        importlib.import_module("hpd.daemon.main")
        importlib.import_module("anyio._backends._asyncio")  # which anyio loads at its first run
        return importlib.import_module("hpd.admin.cli").main
    for module in pkgutil.iter_modules(importlib.import_module("hpctl.commands").__path__):
        importlib.import_module(f"hpctl.commands.{module.name}")
    return importlib.import_module("hpctl.cli").main


def _serve(program, connection):
    from hpd.trial.prctl import show_as

    sys.path.insert(0, os.path.dirname(sys.executable))  # as for a script in that folder
    main = _import_main(program)
    gc.freeze()  # Otherwise each fork's first collection would copy every page that it shares.
    while pipes := socket.recv_fds(connection, 1, 2)[1]:
        with connection.makefile("rb") as request:
            sys.argv, cwd, env = pickle.load(request)
        if (pid := os.fork()) == 0:
            connection.close()
            _redirect_output(pipes)
            os.chdir(cwd)
            os.environ.clear()
            os.environ.update(env)
            show_as(sys.argv, os.environb)  # A bench finds its processes by their variables.
            _run_and_exit(main)
        for pipe in pipes:
            os.close(pipe)
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_and_exit(main):
    """Skips the interpreter's freeing of every module, which would copy all the shared pages."""
    try:
        sys.exit(main())
    except SystemExit as exit:
        if isinstance(exit.code, str):
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit.code or 0)


def _redirect_output(pipes):
    """The streams are opened again, because the old ones remember that they could seek."""
    for fd, name, pipe in zip((1, 2), ("stdout", "stderr"), pipes, strict=True):
        os.dup2(pipe, fd)
        os.close(pipe)
        buffering = 1 if name == "stderr" else -1
        stream = os.fdopen(fd, "w", buffering, errors=getattr(sys, name).errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
