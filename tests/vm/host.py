"""What the check needs of the machine that it runs on: programs, and a Debian mirror."""

import shutil
import subprocess

_PACKAGE_OF = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "debootstrap": "debootstrap",
    "mkfs.ext4": "e2fsprogs",
}


class CannotRun(Exception):
    """Something is amiss on the host, so nothing was learnt about hpd."""


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        packages = " ".join(_PACKAGE_OF[program] for program in missing)
        raise CannotRun(f"Not on PATH: {', '.join(missing)}. Run: apt-get install {packages}")


def run(*command, cwd=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        tail = (done.stdout + done.stderr)[-3000:]
        raise CannotRun(f"`{' '.join(words)}` ended with status {done.returncode}:\n{tail}")
    return done.stdout


def debian_mirror():
    """The one that apt uses here."""
    if shutil.which("apt-get"):
        only_debian = ("Origin: Debian", "Label: Debian")
        if found := run("apt-get", "indextargets", "--format", "$(REPO_URI)", *only_debian).split():
            return found[0]
    raise CannotRun("apt knows no Debian mirror. Run `apt-get update`, or pass --mirror URL.")
