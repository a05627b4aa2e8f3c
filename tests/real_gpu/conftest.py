import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def cuda():
    if not os.environ.get("CHECK_REAL_GPU"):
        pytest.skip("needs a real card: run scripts/gpu-check")
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe], check=False).returncode:
        pytest.skip("torch sees no CUDA card here, so nothing was checked")


@pytest.fixture
def card(cuda, bench):
    """A daemon that manages the first visible card."""
    bench.start(f"--gpus={os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}")
    return bench
