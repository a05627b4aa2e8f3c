"""Stand-in cards, which hpd reads through the real nvidia-ml-py."""

import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
MIB, GIB = 2**20, 2**30


def compile_libraries(folder):
    for source, library in [("nvml.c", "libnvidia-ml.so.1"), ("libcuda.c", "libcuda.so.1")]:
        command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library}"]
        subprocess.run([*command, "-o", folder / library, HERE / source], check=True)
    return folder


class StandInGpus:
    """Trials use the cards by importing `card`, from card.py."""

    def __init__(self, folder, libraries, sizes):
        self.folder = folder
        (folder / "site-packages").mkdir(parents=True)
        shutil.copy(HERE / "card.py", folder / "site-packages")
        self.env = {
            "LD_LIBRARY_PATH": str(libraries),
            "STAND_IN_GPUS": str(folder),
            "PYTHONPATH": str(folder / "site-packages"),
        }
        self.set("driver", count=len(sizes))
        for index, size in enumerate(sizes):
            self.set(index, total=int(size * GIB), bus=index + 1, reserved=256 * MIB)

    def set(self, card, **values):
        for key, value in values.items():
            self._write(f"{card}.{key}", str(int(value)))

    def occupy(self, card, size, busy=0, graphics=False):
        """Holds memory as a process outside hpd would. The test's own process plays that part."""
        self._write(f"use.{card}.{os.getpid()}", f"{size} {busy} {int(graphics)}")

    def vacate(self, card):
        (self.folder / f"use.{card}.{os.getpid()}").unlink()

    def _write(self, name, text):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / name)


def uuid(index):
    return f"GPU-{index:08}-0000-0000-0000-000000000000"
