"""Finds and parses a user's Python code, and chooses the interpreter that will run it."""

import ast
import os
import shutil
import warnings
from pathlib import Path

from hpd.protocol.errors import Refusal

_MAX_BYTES = 2**20


def interpreter() -> str:
    return "python" if shutil.which("python") else "python3"


def import_roots() -> list[Path]:
    """Where a project's own packages may be. Those in src/ are installed as editable."""
    added = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path(), *(Path(folder) for folder in added if folder), Path("src")]


def find_module(name: str, roots: list[Path]) -> Path | None:
    parts = [part for part in name.split(".") if part]
    files = ["/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"]
    return next((root / x for root in roots for x in files if os.path.isfile(root / x)), None)


def parse_script(path: Path) -> ast.Module:
    remedy = "Name your training script, such as train.py."
    try:
        if not path.is_file():
            raise Refusal(f"There is no file {path}. {remedy}")
        if path.suffix != ".py" or path.stat().st_size > _MAX_BYTES:
            raise Refusal(
                f"{path} is not a Python script of up to 1 MiB. For any other program, write a "
                "study file with `command`, `metric` and `parameters`."
            )
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Refusal(
            f"Cannot read {path} as Python: {error}. Fix it, or if it needs a newer Python, "
            "install hpd with that."
        ) from None
