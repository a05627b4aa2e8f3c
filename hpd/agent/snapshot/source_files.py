"""Collects the user's Python files and configuration, within limits: first what the command is seen
to import, and then all that lies nearby, for imports that only running it would show."""

import contextlib
import heapq
import os
import re
import time
from collections.abc import Iterable
from itertools import islice

from hpd.trial.files.path_classification import SITES, is_installed
from hpd.trial.files.unwrapped import read_small
from hpd.trial.snapshot.input_ledger import is_scratch, may_hold_data

MOST_FILES, MOST_BYTES, MOST_ENTRIES, MOST_SECONDS = 5000, 32 * 2**20, 50_000, 2.0
LARGEST_FILE = 4 * 2**20
MOST_CONFIGS, MOST_CONFIG_BYTES, LARGEST_CONFIG = 2000, 4 * 2**20, 2**17
#: More than this many in one folder are data.
_MOST_CONFIGS_TOGETHER = 200
CONFIG = re.compile(r".*\.(ya?ml|toml|json[c5]?|jsonnet|ini|cfg|conf|gin|hocon|properties|args)")
#: A folder with no Python file among this many entries is taken to hold data.
_SAMPLE = 1000
_NOT_CODE = {*SITES, "__pycache__", "node_modules", "wandb"}
#: These mark an environment, or a daemon's home.
_MARKERS = {"pyvenv.cfg", "conda-meta", "hpd.db"}
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^()]{0,4000}\)|[\w., \t*]+)",
    re.M,
)
_PATH_LINE = re.compile(rb"(?:sys\.path|addsitedir|run_line_magic\('cd',).*")
_QUOTED = re.compile(rb"""["']([^"'\n\0]+)["']""")
_NAMED_FILE = re.compile(rb"""["']([\w./-]+\.py)\b""")
_NAMED_SHELL_SCRIPT = re.compile(rb"""["'](?:[^"'\n]* )?([\w./-]+\.(?:ba)?sh)["' ]""")
_RUNS_PROGRAMS = re.compile(rb"subprocess|os\.system|os\.popen|\.system\(")
_EXTENSION = re.compile(r".*\.(cpython-[\w-]+|abi3)\.so")


def located(path: str) -> str:
    """Resolves links to folders. A link to a file is a file of its own."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


class SourceFiles:
    def __init__(self, cwd: str, import_path: Iterable[str]) -> None:
        self._cwd = cwd
        self._import_path = dict.fromkeys(import_path)
        self._deadline = time.monotonic() + MOST_SECONDS
        self._bytes = self._config_bytes = self._entries = 0
        self._tried: set[str] = set()
        self._searched: set[str] = set()
        self.files: dict[str, bytes] = {}
        self.configs: dict[str, bytes] = {}
        self.roots: list[str] = []
        self.links: dict[str, str] = {}  # links to folders of code, and where they lead
        self.called: list[str] = []  # shell scripts that Python code seems to run
        self.reached: list[str] = []  # the files that the command is seen to use, nearest first
        self.uncopied: list[str] = []  # extension modules, and files past the limits
        self.left_out: list[str] = []  # the files and folders that a limit has kept out

    def add(self, path: str, source: bytes) -> None:
        self.files[path] = source
        self._bytes += len(source)

    def take_config(self, path: str) -> None:
        is_full = len(self.configs) >= MOST_CONFIGS or self._config_bytes >= MOST_CONFIG_BYTES
        is_wanted = not (is_full or path in self.configs or is_scratch(os.path.basename(path)))
        if is_wanted and (text := read_small(path, LARGEST_CONFIG)) is not None:
            self.configs[path] = text
            self._config_bytes += len(text)

    def follow_imports(self, scripts: Iterable[str], modules: Iterable[str]) -> None:
        for path in scripts:
            self._reach(path)
        for name in modules:
            self._import(f"{name}.__main__", self._import_path)
        for path in self.reached:  # grows as it is walked
            if self._is_at_limit():
                break
            self._scan(os.path.dirname(os.path.realpath(path)), self.files[path])

    def search(self, root: str, deep: bool = True) -> None:
        """Folders that hold code are searched before those that seem not to."""
        queue = [(0, 0, root)]
        self.roots.append(root)
        while queue:
            without_code, depth, path = heapq.heappop(queue)
            folder = os.path.realpath(path)
            if folder in self._searched or is_installed(folder):
                continue
            if self._is_at_limit():
                self.left_out.append(folder)
                return
            self._searched.add(folder)
            entries = self._list(folder)
            if depth and any(entry.name in _MARKERS for entry in entries):
                continue
            has_code = any(entry.name.endswith(".py") for entry in entries)
            if has_code and folder != path and depth:
                self.links[path] = folder
            configs = [entry.path for entry in entries if CONFIG.fullmatch(entry.name)]
            if len(configs) <= _MOST_CONFIGS_TOGETHER and may_hold_data(folder, root):
                for config in configs:
                    self.take_config(config)
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _NOT_CODE:
                    continue
                if entry.name.endswith(".py"):
                    self._take(entry.path)
                elif _EXTENSION.fullmatch(entry.name):
                    self.uncopied.append(entry.path)
                elif deep and _is_folder(entry):
                    heapq.heappush(queue, (without_code + (not has_code), depth + 1, entry.path))

    def _list(self, folder: str) -> list[os.DirEntry[str]]:
        entries: list[os.DirEntry[str]] = []
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries += islice(listing, _SAMPLE)
            self._entries += len(entries)
            if len(entries) == _SAMPLE:
                has_code = any(entry.name.endswith(".py") for entry in entries)
                if not has_code and not any(os.path.dirname(x) == folder for x in self.reached):
                    return []
                entries += islice(listing, MOST_ENTRIES // 5 - _SAMPLE)
                self._entries += len(entries) - _SAMPLE
                if next(listing, None):
                    self.left_out.append(folder)
        return sorted(entries, key=lambda entry: entry.name)

    def _scan(self, folder: str, source: bytes) -> None:
        for line in _PATH_LINE.findall(source):
            self._guess_folders(folder, [os.fsdecode(x) for x in _QUOTED.findall(line)])
        for name in _NAMED_FILE.findall(source):
            for base in (folder, self._cwd):
                self._reach(os.path.join(base, name.decode()))
        for name in _NAMED_SHELL_SCRIPT.findall(source) if _RUNS_PROGRAMS.search(source) else ():
            paths = (os.path.join(base, name.decode()) for base in (folder, self._cwd))
            self.called += map(located, filter(os.path.isfile, paths))
        for origin, listed in _IMPORT.findall(source):
            parent = origin.decode().lstrip(".")
            dots = len(origin) - len(parent)
            within = [folder + "/.." * (dots - 1)] if dots else list(self._import_path)
            for name in re.findall(r"(?:^|[,(\n])\s*([\w.]+|\*)", listed.decode(errors="replace")):
                self._import(f"{parent}.{name}".lstrip("."), within)

    def _guess_folders(self, folder: str, parts: list[str]) -> None:
        """Where a line that changes `sys.path` may point. A wrong guess only copies more."""
        parts = [part for part in parts if part != "cd"]
        for base in (folder, f"{folder}/..", f"{folder}/../..", self._cwd):
            for tail in ("", *parts, "/".join(parts)):
                for path in (os.path.join(base, os.path.expanduser(tail)), f"{base}/{tail}"):
                    if os.path.isdir(path):
                        self._import_path[os.path.realpath(path)] = None

    def _import(self, name: str, within: Iterable[str]) -> None:
        for path in within:
            for part in name.split("."):
                path = f"{path}/{part}"
                self._reach(f"{path}.py")
                if not os.path.isdir(path):
                    break
                self._reach(f"{path}/__init__.py")

    def _reach(self, path: str) -> None:
        if path not in self._tried:
            self._tried.add(path)
            if path in self.files or os.path.isfile(path):
                path = located(path)
                if not is_installed(path) and self._take(path) and path not in self.reached:
                    self.reached.append(path)
            elif os.path.isfile(extension := path.removesuffix(".py") + ".so"):
                self.uncopied.append(extension)

    def _take(self, path: str) -> bool:
        if path not in self.files:
            source = None if self._is_full() else read_small(path, LARGEST_FILE)
            if source is not None:
                self.add(path, source)
            elif os.path.isfile(path) and os.access(path, os.R_OK):
                self.left_out.append(path)
                self.uncopied.append(path)
        return path in self.files

    def _is_full(self) -> bool:
        return len(self.files) >= MOST_FILES or self._bytes >= MOST_BYTES

    def _is_at_limit(self) -> bool:
        return self._is_full() or self._entries >= MOST_ENTRIES or time.monotonic() > self._deadline


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links
        return False
