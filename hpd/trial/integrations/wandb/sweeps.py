"""Lets a script written for a Weights & Biases sweep run as a trial, with or without an account.

The package itself reads the parameters, from the file that WANDB_SWEEP_PARAM_PATH names. The hooks
look at no variable during the import, which may happen in a template.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.integrations import loggers
from hpd.trial.integrations.wandb import account, config, runs
from hpd.trial.integrations.wandb.config import merged
from hpd.trial.integrations.wandb.history import Summary
from hpd.trial.patching import around

_INCOMPATIBLE = (AttributeError, KeyError, TypeError, ValueError)
#: Found during the import, and told once a run starts.
_faults: list[Exception] = []
#: What the script has passed to `wandb.login` and `wandb.setup`.
_session: dict[str, str] = {}


def watch_runs(sdk: ModuleType) -> None:
    """The package goes on to take its public functions from `wandb.sdk`."""
    for attach in (_watch_methods, _watch_summaries, _watch_session, config.watch):
        try:
            attach(sdk)
        except _INCOMPATIBLE as error:
            _faults.append(error)
    _watch_init(sdk)


def replace_agent(module: ModuleType) -> None:
    """In a study that has parameters, hpd is the agent, and a trial is one call of the function."""

    @around(module, "agent")
    def agent(original: Any, sweep_id: str, function: Any = None, *rest: Any, **named: Any) -> Any:
        if function is None or not _swept():
            return original(sweep_id, function, *rest, **named)
        channel.note(
            "wandb agent",
            "wandb.agent calls its function once in each trial. The study file sets the search: "
            "the script's own sweep and `count` are not used.",
        )
        function()
        return sys.modules["wandb"].finish()


def _watch_init(sdk: ModuleType) -> None:
    @around(sdk, "init")
    def init(original: Any, *arguments: Any, **keywords: Any) -> Any:
        if not loggers.is_in_trial():
            return original(*arguments, **keywords)
        for fault in _faults:
            _note_incompatibility(fault)
        swept = _swept()
        mode = _choose_mode(keywords)
        is_disabled = mode == "disabled"
        runs.identify(keywords, is_online=mode in (None, "online"))
        if is_disabled and swept and "config" in keywords:
            # A disabled run would drop the defaults inside a swept group, or clash with them.
            with _noting_incompatibility():
                defaults = sdk.helper.parse_config(keywords["config"] or {})
                keywords["config"] = {name: x for name, x in defaults.items() if name not in swept}
                swept = {name: merged(defaults.get(name), x) for name, x in swept.items()}
        run = original(*arguments, **keywords)
        with _noting_incompatibility():
            if swept and (is_disabled or run.disabled):  # as in any other mode
                run.config.update_locked(swept, user="sweep", _allow_val_change=True)
            runs.history(run)
            config.expect_reads()
            if run.disabled:
                _watch_disabled(run)
            _check(sdk, run, swept)
        return run


def _choose_mode(keywords: dict[str, Any]) -> str | None:
    """The mode that the run will have. One that could only fail to log in goes offline."""
    settings = {
        **account.users_settings(),
        **_session,
        **account.chosen_in(keywords.get("settings")),
        **({"mode": keywords["mode"]} if keywords.get("mode") else {}),
    }
    if not account.would_ask_for_key(settings):
        return settings.get("mode")
    keywords["mode"] = "offline"
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    channel.note(
        "wandb offline",
        "Nobody is logged in to Weights & Biases, so wandb runs offline, and `wandb sync` can "
        "upload its runs later. With WANDB_MODE=disabled it keeps none, and trials start sooner.",
    )
    return "offline"


def _watch_session(sdk: ModuleType) -> None:
    def would_ask_for_key() -> bool:
        return loggers.is_in_trial() and account.would_ask_for_key(
            {**account.users_settings(), **_session}
        )

    @around(sdk, "login")
    def login(original: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("host"):
            _session["base_url"] = keywords["host"]
        if keywords.get("key") or any(arguments[:2]):  # older versions take the key second
            _session["api_key"] = "given"
        # It would ask for a key, and nobody is there to type one.
        return False if would_ask_for_key() else original(*arguments, **keywords)

    @around(sdk, "setup")
    def setup(original: Any, settings: Any = None, *arguments: Any, **keywords: Any) -> Any:
        _session.update(account.chosen_in(settings))
        if would_ask_for_key():  # the service that starts now would keep the setting
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        return original(settings, *arguments, **keywords)

    @around(sdk, "sweep")
    def sweep(original: Any, *arguments: Any, **keywords: Any) -> Any:
        return "hpd" if _swept() else original(*arguments, **keywords)


def _watch_methods(sdk: ModuleType) -> None:
    run = sdk.wandb_run.Run
    for name in ("log", "define_metric", "finish"):
        setattr(run, name, _followed_by(getattr(run, name), _to_history(name)))

    def leave(run: Any, kind: Any, *_: Any) -> None:
        runs.history(run).finish(int(kind is not None))

    run.__exit__ = _followed_by(run.__exit__, leave)


def _to_history(name: str) -> Callable[..., None]:
    return lambda run, /, *given, **named: getattr(runs.history(run), name)(*given, **named)


def _watch_summaries(sdk: ModuleType) -> None:
    def listen(summary: Any, record: Any) -> None:
        run = summary._update_callback.__self__
        values = {".".join(map(str, item.key)): item.value for item in record.update}
        runs.history(run).summarize(values)

    # Every way of setting one ends here, that of a nested key too.
    summary = sdk.wandb_summary.Summary
    summary._update = _followed_by(summary._update, listen)


def _watch_disabled(run: Any) -> None:
    """A disabled run has stubs in place of the methods that are watched."""
    summary = Summary(runs.history(run))

    def unbound(stub: Any) -> Any:
        return lambda _, /, *arguments, **keywords: stub(*arguments, **keywords)

    def log(_: Any, data: Any, *arguments: Any, **keywords: Any) -> None:
        dict.update(summary, data)

    stubs = {"log": log, "define_metric": unbound(run.define_metric), "finish": unbound(run.finish)}
    package: Any = sys.modules["wandb"]
    for name, stub in stubs.items():
        setattr(run, name, MethodType(_followed_by(stub, _to_history(name)), run))
    run.summary = summary
    if package.run is run:
        package.summary, package.log, package.define_metric = summary, run.log, run.define_metric


def _followed_by(method: Any, listen: Callable[..., None]) -> Any:
    """The package goes first, so that what it refuses is not reported."""

    @functools.wraps(method)
    def followed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        with _noting_incompatibility():
            listen(self, *arguments, **keywords)
        return result

    vars(followed)["reports_to_hpd"] = True
    return followed


def _check(sdk: ModuleType, run: Any, swept: dict[str, Any]) -> None:
    if not hasattr(run.log, "reports_to_hpd"):
        raise TypeError("a run logs in a way that hpd does not see")
    if not isinstance(run.summary, (Summary, sdk.wandb_summary.Summary)):
        raise TypeError("a run has a summary of another kind")
    for name, value in swept.items():
        found = run.config.get(name.strip("-"))
        is_artifact = isinstance(value, str) and value.startswith("wandb-artifact://")
        if merged(found, value) != found and not is_artifact:
            raise ValueError(f"wandb.config lacks the trial's value for {name}")


def _swept() -> dict[str, Any]:
    """This avoids `hpd.params()`, which would count as the script's reading them."""
    is_swept = "WANDB_SWEEP_PARAM_PATH" in os.environ
    return dict(json.loads(os.environ.get("HPD_PARAMS", "{}"))) if is_swept else {}


@contextlib.contextmanager
def _noting_incompatibility() -> Iterator[None]:
    try:
        yield
    except _INCOMPATIBLE as error:
        _note_incompatibility(error)


def _note_incompatibility(error: Exception) -> None:
    version = getattr(sys.modules.get("wandb"), "__version__", "unknown")
    channel.note(
        "wandb misfit",
        f"hpd's hook does not fit wandb {version} ({error}), so parameters or metrics may be "
        "missed. Install a version that docs/wandb.md lists, or pass ${args} and print the metric.",
    )
