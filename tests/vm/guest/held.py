"""A trial that runs until it is let go: `held.py NAME` ends once the file `NAME.go` exists.

It then reports the number in that file, which it could not have known before. With `--hog`, its
first attempt instead takes RAM until the kernel kills it.
"""

import mmap
import os
import sys
import time
from pathlib import Path

import hpd

name, attempt = sys.argv[1], os.environ["HPD_ATTEMPT"]
print(f"attempt {attempt} begins")
Path(f"{name}.{attempt}.pid").write_text(f"{os.getpid()}\n")

hoard = []
while "--hog" in sys.argv and attempt == "0":
    # In one system call. A loop that needs its own code paged back in would thrash for minutes.
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    hoard.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

go = Path(f"{name}.go")
while not go.exists():
    time.sleep(0.2)
Path(os.environ["HPD_TRIAL_DIR"], "result").write_text(go.read_text())
hpd.report(answer=float(go.read_text()))
print(f"attempt {attempt} ends")
