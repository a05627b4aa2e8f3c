"""Keeps what a trial of a search would upload to the Hugging Face Hub in the trial's own folder.

Every library publishes through `HfApi`, so its methods that change a repository are stood in for.
A script that reads back what it has pushed gets the trial's own files.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.checkpoints import is_in_trial_folder
from hpd.trial.files import copying
from hpd.trial.patching import around, wrap

#: These change a repository, and leave nothing to keep.
_SKIPPED = (
    *("create_branch", "delete_branch", "create_tag", "delete_tag"),
    *("delete_repo", "move_repo", "update_repo_settings", "update_repo_visibility"),
    *("delete_files", "super_squash_history", "permanently_delete_lfs_files"),
)
_COMMIT = "0" * 40


def _is_held_back() -> bool:
    return os.environ.get("HPD_REDIRECT_OUTPUT") == "1" and os.environ.get("HPD_PUBLISH") != "1"


def watch_trainer(module: ModuleType) -> None:
    @around(module.Trainer, "_push_from_checkpoint")
    def push_from_checkpoint(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        strategy = self.args.hub_strategy
        if _is_held_back() and strategy != "end":
            # Copies of checkpoints would outlast the budget for them.
            self.args.hub_strategy = type(strategy)("every_save")
        try:
            return original(self, *arguments, **options)
        finally:
            self.args.hub_strategy = strategy


def watch_hub(module: ModuleType) -> None:
    writes: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_SKIPPED, lambda *_: None),
        "create_repo": _create,
        "preupload_lfs_files": _commit,
        "create_commit": _commit,
        "upload_folder": _upload,
        "upload_large_folder": _upload,
    }
    reads: dict[str, Callable[[dict[str, Any]], Any]] = {
        "repo_info": lambda call: module.ModelInfo(id=call["repo_id"], sha=_COMMIT, siblings=[]),
        "get_paths_info": lambda _: [],
        "list_repo_tree": _list_nothing,
    }
    for name, action in {**writes, **reads}.items():
        if hasattr(module.HfApi, name):
            handler = _stand_in if name in writes else _as_if_empty
            wrap(module.HfApi, name, functools.partial(handler, action))
            if name in vars(module):  # a method of its default client, already bound
                setattr(module, name, getattr(module.api, name))


def _stand_in(action: Any, method: Any, /, self: Any, *arguments: Any, **options: Any) -> Any:
    if not _is_held_back():
        return method(self, *arguments, **options)
    call = _named(method, (self, *arguments), options)
    result = action(self, call)
    if not call.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _create(api: Any, call: dict[str, Any]) -> Any:
    repo, kind = call["repo_id"], call.get("repo_type")
    if "/" not in repo:
        try:
            repo = f"{api.whoami(call.get('token'))['name']}/{repo}"
        except Exception:  # a trial that publishes nothing needs no account
            repo = f"unpublished/{repo}"
    _folder(repo, kind).mkdir(parents=True, exist_ok=True)
    _read_back("huggingface_hub.file_download", "_hf_hub_download_to_cache_dir", _own_first)
    if "transformers" in sys.modules:
        _read_back("transformers.utils.hub", "cached_files", _own_model)
    prefix = "" if kind in (None, "model") else f"{kind}s/"
    return _hub().RepoUrl(f"{api.endpoint}/{prefix}{repo}", endpoint=api.endpoint)


def _upload(api: Any, call: dict[str, Any]) -> Any:
    source, utils = Path(call["folder_path"]).expanduser(), sys.modules["huggingface_hub.utils"]
    if not source.is_dir():
        raise ValueError(f"{source} is not a folder, so it cannot be uploaded")
    own = Path(os.environ["HPD_TRIAL_DIR"], "hub").resolve()
    files = [x for x in source.rglob("*") if x.is_file() and own not in x.resolve().parents]
    names = utils.filter_repo_objects(
        [str(x.relative_to(source)) for x in files if ".git" not in x.parts],
        allow_patterns=call.get("allow_patterns"),
        ignore_patterns=call.get("ignore_patterns"),
    )
    inside = call.get("path_in_repo") or ""
    return _keep(api, call, {f"{inside}/{name}": source / name for name in names})


def _commit(api: Any, call: dict[str, Any]) -> Any:
    """A file that was uploaded ahead of its commit may since have been deleted."""
    operations = call.get("operations") or call.get("additions") or ()
    added = [x for x in operations if hasattr(x, "path_or_fileobj") and not vars(x).get("kept")]
    for operation in added:
        operation.kept = "additions" in call
    return _keep(api, call, {x.path_in_repo: x.path_or_fileobj for x in added})


def _keep(api: Any, call: dict[str, Any], files: dict[str, Any]) -> Any:
    url = _create(api, call)
    folder = _folder(url.repo_id, call.get("repo_type"))
    for name, source in files.items():
        target = folder / name.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(source, (str, Path)):
            target.unlink(missing_ok=True)  # it may be a link
            target.write_bytes(source if isinstance(source, bytes) else source.read())
        elif not (target.exists() and target.samefile(source)):
            target.unlink(missing_ok=True)
            # Another trial may write over a file that is outside this one's folder.
            real = os.path.realpath(source)
            copy = copying.link_or_copy if is_in_trial_folder(real) else shutil.copyfile
            copy(real, str(target))
    text = (
        "Trials of a search upload nothing to the Hugging Face Hub. Each keeps what it would have "
        "uploaded under hub/ in its own folder, which `hpctl best` names. Publish the winner's "
        "with `hf upload REPOSITORY FOLDER`. If each trial names a repository of its own, and all "
        "are to be published, set HPD_PUBLISH=1."
    )
    channel.note("hub", text)
    message = call.get("commit_message") or ""
    fields = {"commit_message": message, "commit_description": "", "oid": _COMMIT}
    if "_endpoint" in _hub().CommitInfo.__dataclass_fields__:
        fields["_endpoint"] = api.endpoint
    return _hub().CommitInfo(commit_url=f"{url}/commit/{_COMMIT}", **fields)


def _as_if_empty(
    answer: Any, method: Any, /, self: Any, repo_id: str, *rest: Any, **named: Any
) -> Any:
    """A repository that the script has made is not on the Hub."""
    if not _is_kept(repo_id, named.get("repo_type")):
        return method(self, repo_id, *rest, **named)
    try:
        found = method(self, repo_id, *rest, **named)
        return list(found) if inspect.isgenerator(found) else found
    except _hub().RepositoryNotFoundError:
        return answer(_named(method, (self, repo_id, *rest), named))


def _list_nothing(call: dict[str, Any]) -> list[Any]:
    if path := call.get("path_in_repo"):
        raise _missing(path)
    return []


def _missing(path: object) -> Any:
    errors = sys.modules["huggingface_hub.errors"]
    return errors.LocalEntryNotFoundError(f"{path} has not been uploaded")


def _named(method: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return {**inspect.signature(method).bind_partial(*arguments).arguments, **options}


@functools.cache
def _read_back(module: str, function: str, handler: Callable[..., Any]) -> None:
    if hasattr(owner := importlib.import_module(module), function):
        wrap(owner, function, handler)


def _own_first(download: Any, **call: Any) -> Any:
    if not _is_kept(call["repo_id"], call["repo_type"]):
        return download(**call)
    own = _folder(call["repo_id"], call["repo_type"]) / call["filename"]
    try:
        return str(own) if own.is_file() else download(**call)
    except _hub().RepositoryNotFoundError:
        raise _missing(call["filename"]) from None


def _own_model(find: Any, path_or_repo_id: Any, *rest: Any, **named: Any) -> Any:
    """`from_pretrained` looks in the Hub's cache, where it might find an older model."""
    repo, kind = str(path_or_repo_id), named.get("repo_type")
    is_own = not os.path.isdir(repo) and _is_kept(repo, kind)
    if is_own and (_folder(repo, kind) / "config.json").exists():
        path_or_repo_id = str(_folder(repo, kind))
    return find(path_or_repo_id, *rest, **named)


def _is_kept(repo: str, kind: str | None) -> bool:
    return _is_held_back() and "/" in repo and _folder(repo, kind).is_dir()


def _folder(repo: str, kind: str | None) -> Path:
    return Path(os.environ["HPD_TRIAL_DIR"], "hub", f"{kind or 'model'}s", repo)


def _hub() -> Any:
    return sys.modules["huggingface_hub.hf_api"]
