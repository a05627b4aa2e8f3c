"""Runs in the guest as root, and runs the host's commands: a line of JSON in, a line out."""

import base64
import json
import subprocess
import tempfile
import time
from pathlib import Path

PORT = Path("/dev/virtio-ports/control")


def perform(request):
    # Files in memory, not pipes: a command may leave behind a process that holds them open.
    stdin, stdout, stderr = (tempfile.TemporaryFile(dir="/run") for _ in range(3))  # noqa: SIM115
    with stdin, stdout, stderr:
        stdin.write(base64.b64decode(request["input"]))
        stdin.seek(0)
        try:
            status = subprocess.call(
                ["/bin/sh", "-c", request["command"]],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                **request["options"],
            )
        except subprocess.TimeoutExpired:
            status = None
        return {"status": status, "stdout": text_of(stdout), "stderr": text_of(stderr)}


def text_of(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def main():
    while not PORT.exists():
        time.sleep(0.1)
    with PORT.open("r+b", buffering=0) as port:
        reader = open(port.fileno(), "rb", closefd=False)  # noqa: SIM115
        writer = open(port.fileno(), "wb", closefd=False)  # noqa: SIM115
        answer = "ready"
        while True:
            writer.write(json.dumps(answer).encode() + b"\n")
            writer.flush()
            answer = perform(json.loads(reader.readline()))


if __name__ == "__main__":
    main()
