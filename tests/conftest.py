import compileall
import gc
import os
import signal
import subprocess
import venv
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.bench import ROOT, Bench
from tests.support.gpus import StandInGpus, compile_libraries
from tests.support.rays import Island, NoNamespace

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `scripts/test &` and nohup leave these ignored, which every command under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_sessionstart():
    # A home's runtime gets the bytecode that it finds here. Every test would compile the rest anew.
    compileall.compile_dir(ROOT / "hpd/trial", quiet=2)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection searches torch, pandas and the rest again.


@pytest.fixture
def bench(tmp_path):
    """No daemon is running yet."""
    bench = Bench(tmp_path)
    yield bench
    bench.close()


@pytest.fixture
def hpd(bench):
    """A running daemon with 8 cores and no cards."""
    bench.start()
    return bench


@pytest.fixture(scope="session")
def python_without_hpd(tmp_path_factory):
    """It borrows the tests' libraries. `scripts/old-versions` names other environments."""
    folder = Path(os.environ.get("USERS_ENVIRONMENT") or tmp_path_factory.mktemp("user"))
    if not (folder / "bin").exists():
        venv.create(folder, symlinks=True)
        # A folder that is named in a .pth file has its own ignored, and so the checkout's hpd.
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    found = subprocess.run([folder / "bin/python", "-Ic", "import hpd"], capture_output=True)
    assert b"No module named 'hpd'" in found.stderr
    return folder / "bin/python"


@pytest.fixture
def offline(bench, python_without_hpd):
    """Like `hpd`, but trials can reach only loopback, and their `python` has no hpd installed."""
    try:
        island = Island()
    except NoNamespace as error:
        pytest.skip(str(error))
    with island:
        bench.env |= {"PATH": f"{python_without_hpd.parent}:{bench.env['PATH']}", **NO_TELEMETRY}
        bench.prefix = island.prefix
        bench.start()
        bench.prefix = []
        yield bench


@pytest.fixture(scope="session")
def stand_in_libraries(tmp_path_factory):
    return compile_libraries(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def install_gpus(bench, tmp_path, stand_in_libraries):
    """Gives the bench stand-in cards of these sizes in GiB. Call it before starting the daemon."""

    def install(*sizes):
        # The folder is hidden, so that a change in it is not taken for a change in the data.
        gpus = StandInGpus(tmp_path / ".gpus", stand_in_libraries, sizes)
        bench.env |= gpus.env
        return gpus

    return install
