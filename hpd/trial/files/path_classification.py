"""Says at which paths trials are kept apart, whose code a file is, and what a name suggests."""

from __future__ import annotations

import os
import sys

from hpd.trial.files.unwrapped import real_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from types import FrameType


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


#: The names of the folders that libraries are installed in.
SITES = ("site-packages", "dist-packages")
#: A pattern for the name of a Python interpreter.
PYTHON = r"python[\d.]*t?"
_STANDARD = os.path.dirname(os.__file__) + "/", "<frozen"
_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + "/"
#: The programs that own these see to it that several processes can use them.
_SHARED_FOLDERS = {*SITES, *words(".cache .git __pycache__ wandb mlruns mlartifacts")}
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
#: What `datasets` writes from these functions is no cache.
_SAVING = words("save_to_disk _save_to_disk_single to_csv to_json to_parquet")
#: hpd's file in a checkpoint or a trial's folder. The script's listings leave it out.
RANDOM_STATE = ".hpd-random-state"
#: Written last into a Trainer's checkpoint, once the rest is synced.
MARK = "hpd-complete.json"
TABLES = words(
    ".csv .tsv .json .jsonl .txt .md .pkl .pickle .xlsx .parquet .feather .yaml .yml .npy"
)
_WEIGHTS = words(".pt .pth .pth.tar .ckpt .safetensors .bin .keras .h5 .onnx .joblib .ubj .cbm")
_CHECKPOINT_WORDS = ("ckpt", "checkpoint", "state", "best", "last")
_MODEL_WORDS = ("model", "weight", *_CHECKPOINT_WORDS)
#: The start of a path that a script would resume from: a Trainer's folder, or a checkpoint file.
RESUME_POINT = (
    r".*?/checkpoint-\d+(?=/|$)"
    r"|.*/([^/]*\.ckpt|(last|latest|[^/]*(checkpoint|ckpt))[^/]*\.(pth?|pkl|tar|bin|keras|h5))$"
)
_TABLE_WORDS = ("result", "score", "table", "board", "runs", "experiment", "comparison", "summary")
_DATA_WORDS = ("data", "cache", "feat", "process", "prep", "token", "embed", "shard")
_SETTINGS_WORDS = ("conf", "cfg", "args", "param", "setting", "option")
_RUN_WORDS = ("", "version", "run", "exp", "experiment", "train", "trial")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def real_folder(folder: str) -> str:
    """The result has no slash at its end, so that of `/` is empty."""
    return real_path(folder or "/").rstrip("/")


def hpd_folders(inner: str) -> list[str]:
    """`inner` lies in a study's folder. The home itself is left out, as a project may lie there."""
    home = inner.rpartition("/studies/")[0]
    return [f"{home}/{name}" for name in ("studies", "running", "runtimes", "nodes")]


class Places:
    """Gives each folder one name however it is spelt. It resolves no link until first asked."""

    def __init__(self, root: str, ours: list[str], environ: Mapping[str, str]) -> None:
        """`root` is where the study was submitted, and `ours` are hpd's own folders."""
        caches = [os.path.abspath(x) for name in _CACHE_VARIABLES if (x := environ.get(name))]
        self._given = ours, ["/dev", "/proc", "/sys", *caches], environ.get("HOME") or "/root"
        self._root, self._borders = root, set[str]()

    def _resolve(self) -> set[str]:
        ours, shared, home = self._given
        self._ours = tuple(f"{real_folder(x)}/" for x in ours)
        self._shared = [*(f"{real_folder(x)}/" for x in shared), f"{real_folder(home)}/."]
        special = (*self._ours, *self._shared[:-1], f"{self._root}/", f"{real_folder(self._root)}/")
        self._borders = _SHARED_FOLDERS | {os.path.basename(x[:-1]) for x in special}
        return self._borders

    def is_border(self, name: str) -> bool:
        """Whether a folder of that name may be treated otherwise than the one that it is in."""
        return name in (self._borders or self._resolve())

    def is_hpds(self, real: str) -> bool:
        if not self._borders:
            self._resolve()
        return f"{real}/".startswith(self._ours)

    def name(self, real: str) -> str | None:
        """The ledger's name for a folder, or None if all trials share what is in it."""
        root = real_folder(self._root)  # the project may have moved, and left a link
        is_inside = is_within(real, root)
        rest = real[len(root) :] if is_inside else real
        if self.is_hpds(real) or not _SHARED_FOLDERS.isdisjoint(rest.split("/")):
            return None
        for shared in self._shared:
            is_project = is_inside and f"{root}/".startswith(shared)
            if f"{real}/".startswith(shared) and not is_project:
                return None
        return self._root + rest if is_inside else real


def is_installed(path: str) -> bool:
    return "-packages" in path and any(name in SITES for name in path.split("/"))


def is_standard(path: str) -> bool:
    return f"{path}/".startswith(_STANDARD) and not is_installed(path)


def is_hpd_or_standard(path: str) -> bool:
    return f"{path}/".startswith(_RUNTIME) or is_standard(path)


def is_users(path: str) -> bool:
    return not (is_installed(path) or is_hpd_or_standard(path))


def site_folders() -> list[str]:
    return [entry for entry in map(str, sys.path) if os.path.basename(entry) in SITES]


def is_for_a_library() -> bool:
    """Whether the caller is a library that has its own way of sharing the files that it writes."""
    frame: FrameType | None = sys._getframe(1)
    found = False
    while frame and not is_users(frame.f_code.co_filename):
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.startswith("datasets.") and function in _SAVING:
            return False
        found = found or module.startswith(_SHARING_LIBRARIES) or function == "_get_default_tempdir"
        frame = frame.f_back
    return found


def _name_has(path: str, any_of: tuple[str, ...]) -> bool:
    name = path.rpartition("/")[2].lower()
    return any(word in name for word in any_of)


def is_a_lock(path: str) -> bool:
    return os.path.basename(path).lower().rpartition(".")[2] in ("lock", "lck", "lockfile", "sock")


def is_model(path: str) -> bool:
    is_named_so = _name_has(path, _MODEL_WORDS) and not is_named_as_a_table(path)
    return is_named_so or path.lower().endswith(_WEIGHTS)


def is_named_as_a_checkpoint(path: str) -> bool:
    """Unlike `model.bin`, such a name is never that of a download."""
    return _name_has(path, _CHECKPOINT_WORDS)


def is_named_as_a_table(path: str) -> bool:
    return _name_has(path, _TABLE_WORDS)


def is_named_as_data(path: str) -> bool:
    return _name_has(path, _DATA_WORDS)


def may_be_a_table(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    is_settings = _name_has(name, _SETTINGS_WORDS) and not is_named_as_a_table(name)
    is_of_one_model = "best" in name or is_settings or is_model(name)
    if name.endswith(".npy"):  # which is seldom a table
        return is_named_as_a_table(name) and not is_of_one_model
    return name.endswith((".csv", ".tsv")) or (name.endswith(TABLES) and not is_of_one_model)


def is_for_one_run(path: str) -> bool:
    """Whether a folder is named by the clock, or by the next free number."""
    name = path.rpartition("/")[2].lower()
    shape = "".join("0" if x.isdigit() else x for x in name if x not in "-_:. ")
    is_first = name in ("exp", "run") or path.split("/")[-3::2] == ["runs", "train"]
    is_numbered = shape[-1:] == "0" and shape.rstrip("0") in _RUN_WORDS
    return is_first or is_numbered or "000000" in shape
