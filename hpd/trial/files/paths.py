"""Says which paths trials are kept apart at, and gives each one name however it is spelt."""

from __future__ import annotations

import os
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import FrameType


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


#: Their owners see to it that several processes can use them.
_SHARED_FOLDERS = set(
    words(".cache .git __pycache__ site-packages dist-packages wandb mlruns mlartifacts")
)
_CACHE_VARIABLES = words(
    """HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TRANSFORMERS_CACHE XDG_CACHE_HOME MPLCONFIGDIR
    TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR NUMBA_CACHE_DIR"""
)
_SHARING_LIBRARIES = words(
    """huggingface_hub.file_download huggingface_hub._snapshot_download datasets. evaluate.
    huggingface_hub._local_folder filelock. mlflow. wandb. joblib.memory joblib._store_backends
    diskcache. triton. torch._inductor. torch._dynamo. torch.hub torch.utils.cpp_extension numba.
    optuna.storages. multiprocessing.util coverage."""
)
#: What `datasets` writes from these is no cache.
_SAVING = words("save_to_disk _save_to_disk_single to_csv to_json to_parquet")
#: In a checkpoint or a trial's folder. Listings leave it out, as the script did not put it there.
RANDOM_STATE = ".hpd-random-state"
TABLES = words(
    ".csv .tsv .json .jsonl .txt .md .pkl .pickle .xlsx .parquet .feather .yaml .yml .npy"
)
_WEIGHTS = words(".pt .pth .pth.tar .ckpt .safetensors .bin .keras .h5 .onnx .joblib .ubj .cbm")
_MODEL_WORDS = ("model", "weight", "ckpt", "checkpoint", "state", "best", "last")
_TABLE_WORDS = ("result", "score", "table", "board", "runs", "experiment", "comparison", "summary")
_DATA_WORDS = ("data", "cache", "feat", "process", "prep", "token", "embed", "shard")
_SETTINGS_WORDS = ("conf", "cfg", "args", "param", "setting", "option")
_RUN_WORDS = ("", "version", "run", "exp", "experiment", "train", "trial")


def real_folder(folder: str) -> str:
    """As `realpath`, which would call the wrappers. It has no slash at its end, even for `/`."""
    try:
        fd = posix.open(folder or "/", os.O_PATH | os.O_CLOEXEC)
    except OSError:
        parent, _, name = folder.rpartition("/")
        return os.path.normpath(f"{real_folder(parent)}/{name}").rstrip("/")
    try:
        return posix.readlink(f"/proc/self/fd/{fd}").rstrip("/")
    finally:
        posix.close(fd)


def of_the_home(inner: str) -> list[str]:
    """hpd's folders, given a path in a study's. The home itself may be where the project is too."""
    home = inner.rpartition("/studies/")[0]
    return [f"{home}/{name}" for name in ("studies", "running", "runtimes", "nodes")]


class Places:
    def __init__(self, root: str, ours: list[str], environ: Mapping[str, str]) -> None:
        """`root` is where the study was submitted, and `ours` are hpd's own folders."""
        self._root, self._ours = root, tuple(f"{real_folder(x)}/" for x in ours)
        caches = [x for name in _CACHE_VARIABLES if (x := environ.get(name))]
        folders = ["/dev", "/proc", "/sys", *map(os.path.abspath, caches)]
        self._shared = tuple(f"{real_folder(x)}/" for x in folders)
        self._settings = f"{real_folder(environ.get('HOME') or '/root')}/."
        #: The names of folders that may be treated otherwise than the one that they are in.
        special = (*self._ours, *self._shared, f"{root}/", f"{real_folder(root)}/")
        self.borders = _SHARED_FOLDERS | {os.path.basename(x[:-1]) for x in special}

    def is_hpds(self, real: str) -> bool:
        return f"{real}/".startswith(self._ours)

    def name(self, real: str) -> str | None:
        """The ledger's name for a folder, or None if all trials share what is in it."""
        root = real_folder(self._root)  # the project may have moved, and left a link
        is_inside = f"{real}/".startswith(f"{root}/")
        rest = real[len(root) :] if is_inside else real
        if self.is_hpds(real) or not _SHARED_FOLDERS.isdisjoint(rest.split("/")):
            return None
        for shared in (*self._shared, self._settings):
            if f"{real}/".startswith(shared) and not f"{root}/".startswith(shared) * is_inside:
                return None
        return self._root + rest if is_inside else real


def is_a_lock(path: str) -> bool:
    return os.path.basename(path).lower().rpartition(".")[2] in ("lock", "lck", "lockfile", "sock")


def is_for_a_library() -> bool:
    """Whether the file is being written by a library that has its own way of sharing it."""
    frame: FrameType | None = sys._getframe(1)
    found = False
    while frame and (is_installed(frame) or is_plumbing(frame)):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.startswith("datasets.") and function in _SAVING:
            return False
        found = found or module.startswith(_SHARING_LIBRARIES) or function == "_get_default_tempdir"
        frame = frame.f_back
    return found


def is_installed(frame: FrameType) -> bool:
    return "-packages/" in frame.f_code.co_filename


def is_plumbing(frame: FrameType) -> bool:
    """Whether it is hpd's or the standard library's."""
    is_standard = frame.f_code.co_filename.startswith(("<frozen", os.path.dirname(os.__file__)))
    is_ours = str(frame.f_globals.get("__name__")).startswith("hpd.")
    return is_ours or (is_standard and not is_installed(frame))


def is_model(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    is_named_so = any(x in name for x in _MODEL_WORDS) and not is_named_as_a_table(name)
    return name.endswith(_WEIGHTS) or is_named_so


def is_a_checkpoint(path: str) -> bool:
    """Whether its name is that of no download."""
    return any(x in path.rpartition("/")[2].lower() for x in _MODEL_WORDS[2:])


def may_be_a_table(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    is_settings = any(x in name for x in _SETTINGS_WORDS) and not is_named_as_a_table(name)
    is_of_one_model = "best" in name or is_settings or is_model(name)
    if name.endswith(".npy"):  # which is seldom a table
        return is_named_as_a_table(name) and not is_of_one_model
    return name.endswith((".csv", ".tsv")) or (name.endswith(TABLES) and not is_of_one_model)


def is_named_as_a_table(path: str) -> bool:
    return any(x in path.rpartition("/")[2].lower() for x in _TABLE_WORDS)


def is_named_as_data(path: str) -> bool:
    return any(x in path.rpartition("/")[2].lower() for x in _DATA_WORDS)


def is_for_one_run(path: str) -> bool:
    """Whether a folder is named by the clock, or by the next free number."""
    name = path.rpartition("/")[2].lower()
    shape = "".join("0" if x.isdigit() else x for x in name if x not in "-_:. ")
    is_first = name in ("exp", "run") or path.split("/")[-3::2] == ["runs", "train"]
    is_numbered = shape[-1:] == "0" and shape.rstrip("0") in _RUN_WORDS
    return is_first or is_numbered or "000000" in shape
