"""Gives each W&B run of a trial an id, a name and a history of its own."""

from __future__ import annotations

import os
from typing import Any

from hpd.trial import channel
from hpd.trial.constants import CLAIMS
from hpd.trial.integrations.wandb import account
from hpd.trial.integrations.wandb.history import History
from hpd.trial.wire import Origin

_histories: dict[str, History] = {}  # by the run's id, in the order of starting


def identify(keywords: dict[str, Any], is_online: bool) -> None:
    """Changes the arguments of `wandb.init`, so that no other trial or run is overwritten."""
    own = os.environ.get("HPD_RUN_ID")
    if not own:
        return
    earlier = _started()
    resume = _given(keywords, "resume", "resume", "WANDB_RESUME")
    asked = _given(keywords, "id", "run_id")
    if not asked and os.environ.get("WANDB_RUN_ID") != own:  # the script has set it
        asked = os.environ.get("WANDB_RUN_ID")
    # Lightning says `allow` of every run, so that alone doesn't ask for an earlier one.
    is_continued = bool(earlier) and resume in (True, "auto", "must")
    suffix = "" if channel.is_first_rank() else f"-rank{os.environ['RANK']}"
    suffix += f"-run{len(earlier) + 1}" if earlier else ""
    if asked:
        id = asked if own in asked else f"{asked[-40:]}-{own}"
    else:
        id = earlier[-1] if is_continued else own + suffix
    if keywords.get("resume_from") or _given(keywords, "mode", "mode", "WANDB_MODE") == "shared":
        return  # the script means one run, whoever else writes to it
    keywords["id"] = id
    is_known = id in earlier or os.environ.get("HPD_ATTEMPT", "0") != "0"
    if resume or (is_online and is_known and not keywords.get("fork_from")):
        keywords["resume"] = "allow"  # `auto` would share a file, and `must` fail on a new id
    name = os.environ.get("WANDB_NAME")
    if name and id not in earlier and not _given(keywords, "name", "run_name"):
        keywords["name"] = name + suffix


def history(run: Any) -> History:
    """A run that is resumed by its id goes on with the same one."""
    id = str(run.id)
    if id not in _histories:
        started = _started()
        if id not in started:
            started.append(id)
            if path := _list_of_runs():
                with open(path, "a") as file:
                    file.write(f"{id}\n")
        number = started.index(id) + 1
        _histories[id] = History(Origin(CLAIMS["logged"], f"run {number}" if number > 1 else ""))
    return _histories[id]


def _given(keywords: dict[str, Any], keyword: str, setting: str, variable: str = "") -> Any:
    chosen = account.setting(keywords.get("settings"), setting)
    return keywords.get(keyword) or chosen or os.environ.get(variable)


def _list_of_runs() -> str | None:
    """The file that lists an attempt's runs, as each fold may have a process of its own."""
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not (path and "HPD_RUN_ID" in os.environ and channel.is_first_rank()):
        return None
    stem = os.path.splitext(path)[0]
    return f"{stem}-{os.environ['HPD_RUN_ID']}-{os.environ['HPD_ATTEMPT']}.runs"


def _started() -> list[str]:
    path = _list_of_runs()
    if path is None or not os.path.exists(path):
        return list(_histories)
    with open(path) as file:
        return file.read().splitlines()
