"""Attaches hpd to libraries as the script imports them, and never imports one itself."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys

from hpd.trial.files import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

#: For each library module, the functions of this package that are handed it once it has loaded.
_HOOKS = {
    "argparse": ["argparse_options.watch"],
    "click.core": ["click_options.watch"],
    "typer._click.core": ["click_options.watch"],
    "hydra.core.override_parser.overrides_parser": ["hydra_overrides.watch_hydra"],
    "hydra.core.utils": ["output_folders.watch_hydra"],
    "lightning.pytorch.trainer.trainer": ["output_folders.watch_lightning"],
    "pytorch_lightning.trainer.trainer": ["output_folders.watch_lightning"],
    "omegaconf.basecontainer": ["hydra_overrides.watch_omegaconf"],
    "transformers.trainer_callback": ["trainer.watch_events"],
    "transformers.training_args": ["trainer.redirect_output"],
    "transformers.trainer": [
        "trainer_resume.watch_training",
        "trainer_series.watch",
        "trainer_arguments.watch",
        "hub_uploads.watch_trainer",
    ],
    "huggingface_hub.hf_api": ["hub_uploads.watch_hub"],
    "lightning.pytorch.trainer.call": ["lightning.watch"],
    "pytorch_lightning.trainer.call": ["lightning.watch"],
    "sklearn.model_selection._split": ["training_loops.watch_folds"],
    "torch.cuda": ["cuda.watch"],
    "torch.distributed.distributed_c10d": ["ranks.watch_grouping"],
    "optuna.study.study": ["search_calls.watch_optuna"],
    "transformers.hyperparameter_search": ["search_calls.watch_backends"],
    "ray._private.worker": ["search_calls.watch_ray"],
    "torch.optim.optimizer": [
        "search_calls.watch_torch_steps",
        "training_loops.watch_first_step",
        "pbt_optimizer.watch_optimizers",
    ],
    "keras.src.callbacks.early_stopping": ["weight_copies.watch_keras"],
    "torch.optim.lr_scheduler": ["pbt_optimizer.watch_schedulers"],
    "keras.src.optimizers.base_optimizer": ["search_calls.watch_keras_steps"],
    "random": ["seeding.seed"],
    "numpy.random": ["seeding.seed"],
    "torch": ["seeding.seed", "weight_copies.watch_torch"],
    "wandb.sdk": ["wandb.watch_runs"],
    "wandb.wandb_agent": ["wandb.replace_agent"],
    "sentencepiece": ["c_files.watch_sentencepiece"],
    "tokenizers.implementations.base_tokenizer": ["c_files.watch_tokenizers"],
    "shutil": ["rmtree.watch", "data_reads.watch_copies"],
    "datasets.data_files": ["data_reads.watch_datasets"],
    "subprocess": ["subprocesses.watch_subprocess"],
}
for _name in libraries.FUNCTIONS:
    _HOOKS.setdefault(_name, []).append("c_files.watch")
_HOOKS["sqlite3"].append("data_reads.watch_sqlite")
#: Signals for dumping Python stacks, which little else uses. The second goes to ranks that may be
#: healthy, so it is SIGURG, which is ignored even when it comes as the interpreter is exiting.
ALL_STACKS, OWN_STACK = 53, 23
_unfit: list[str] = []
_is_in_trial = False


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in {"argparse", "shutil", "subprocess"} & sys.modules.keys():  # from a .pth file
        for hook in _HOOKS[name]:
            _attach(hook, sys.modules[name])
    atexit.register(_send_uncaught_exception)


def enter_trial() -> None:
    """For every Python process of an attempt, once it has the attempt's variables."""
    global _is_in_trial
    group, rank = os.environ.get("HPD_GROUP"), os.environ.get("RANK", "")
    if group and rank.isdigit() and "HPD_RANK_JOINED" not in os.environ:
        from hpd.trial.integrations import ranks

        ranks.join(group, rank)
    elif "HPD_CHANNEL" in os.environ:
        faulthandler.register(ALL_STACKS, 2)
    if os.environ.get("HPD_GPUS"):
        from hpd.trial.integrations import visible_devices

        visible_devices.confine()
    if "[[], true]" in os.environ.get("HPD_ROUTES", ""):  # a searched parameter has no place
        from hpd.trial.integrations import receipts

        atexit.register(receipts.check_unplaced)
    if "HPD_RANDOM_STATE" in os.environ:
        from hpd.trial.integrations import seeding

        seeding.enter()
    if "HPD_SEARCH" in os.environ:
        from hpd.trial import intercept

        intercept.enter()
    _is_in_trial = True
    _tell_of_unfit_hooks()


def _tell_of_unfit_hooks() -> None:
    """A template has nobody to tell, so each of its trials does."""
    for text in _unfit if _is_in_trial else ():
        from hpd.trial import channel

        channel.send("note", topic=text, text=text)


def _send_uncaught_exception() -> None:
    """Output is a poor witness: it may hold handled tracebacks, or a message of many pages."""
    error = getattr(sys, "last_value", None)
    if error is None:
        return
    try:
        import traceback

        from hpd.trial import channel
        from hpd.trial.external_errors import is_external

        lines = traceback.format_exception_only(type(error), error)
        text = "".join(x for x in lines if x[0] != " ")[:2000]
        channel.send("exception", text=text, is_external=is_external(error))
    except Exception:  # the script may have shadowed or broken any module
        pass


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _HOOKS:
            spec = self._ask_others(name, path)
            if spec is not None and spec.loader is not None:  # else it is a plain folder
                _run_after_loading(spec, _HOOKS[name])
            return spec
        if name.startswith("hpd.") and name.count(".") == 1:
            # The runtime copy has only hpd.trial. A job that runs hpctl needs the installed rest.
            installed = [os.path.join(entry, "hpd") for entry in sys.path]
            return self._ask_others(name, [*(path or ()), *installed])
        return None

    def _ask_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None


def _run_after_loading(spec: ModuleSpec, hooks: list[str]) -> None:
    loader = spec.loader
    assert loader is not None
    load = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        load(module)
        if module.__name__ != spec.name:  # a loader may serve several modules
            return
        for hook in hooks:
            _attach(hook, module)

    loader.exec_module = exec_module  # type: ignore[method-assign]


def _attach(hook: str, module: ModuleType) -> None:
    file, _, function = hook.partition(".")
    try:
        getattr(__import__(f"{__name__}.{file}", fromlist=[function]), function)(module)
    except AttributeError as error:
        _unfit.append(
            f"hpd cannot attach to this version of {module.__name__} ({error}), so it runs as it "
            "would without hpd. See the versions that fit in docs/existing-scripts.md."
        )
        _tell_of_unfit_hooks()
