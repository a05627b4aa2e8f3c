"""Attaches hpd to libraries as the script imports them, and never imports one itself.

Each module here serves one library, or does one job for several. `_HOOKS` registers its functions.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys

from hpd.trial.constants import ALL_STACKS
from hpd.trial.files import c_file_openers
from hpd.trial.snapshot import reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def _in_lightning(module: str) -> list[str]:
    return [f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"]


def _in_fabric(module: str) -> list[str]:
    return [f"lightning.fabric.{module}", f"lightning_fabric.{module}"]


#: Each line names a function in this package, and the modules that it is handed once they have
#: loaded. The hooks of one module are called in this order.
_HOOKS = {
    "argparse.watch": ["argparse"],
    "click.watch": ["click.core", "typer._click.core"],
    "hydra.watch_arguments": ["hydra._internal.utils"],
    "hydra.watch_errors": ["hydra._internal.utils"],
    "hydra.watch_run": ["hydra._internal.hydra"],
    "hydra.watch_launchers": ["hydra.core.plugins"],
    "hydra.watch_overrides": ["hydra.core.override_parser.overrides_parser"],
    "hydra.watch_omegaconf": ["omegaconf.basecontainer"],
    "hydra.redirect_output": ["hydra.core.utils"],
    "hydra.watch_jobs": ["hydra.core.utils"],
    "random_generators.seed": ["random", "numpy.random", "torch"],
    "torch.weight_copies.watch": ["torch"],
    "torch.cuda.watch": ["torch.cuda"],
    "torch.distributed.watch": ["torch.distributed.distributed_c10d"],
    "torch.first_step.watch": ["torch.optim.optimizer"],
    "torch.pbt.watch_optimizers": ["torch.optim.optimizer"],
    "torch.pbt.watch_schedulers": ["torch.optim.lr_scheduler"],
    "transformers.events.watch": ["transformers.trainer_callback"],
    "transformers.events.redirect_output": ["transformers.training_args"],
    "transformers.resume.watch": ["transformers.trainer"],
    "transformers.metric_series.watch": ["transformers.trainer"],
    "transformers.arguments.watch": ["transformers.trainer"],
    "huggingface_hub.watch_trainer": ["transformers.trainer"],
    "huggingface_hub.watch_hub": ["huggingface_hub.hf_api"],
    "lightning.events.watch": _in_lightning("trainer.trainer"),
    "lightning.events.watch_fetchers": _in_lightning("loops.fetchers"),
    "lightning.events.watch_results": _in_lightning("trainer.connectors.logger_connector.result"),
    "lightning.events.watch_model_checkpoint": _in_lightning("callbacks.model_checkpoint"),
    "lightning.saved_models.watch": _in_lightning("core.module"),
    "lightning.output_folders.redirect_root": _in_lightning("trainer.trainer"),
    "lightning.output_folders.redirect_checkpoints": _in_lightning("callbacks.model_checkpoint"),
    "lightning.log_folders.redirect_csv": _in_fabric("loggers.csv_logs"),
    "lightning.log_folders.redirect_tensorboard": _in_fabric("loggers.tensorboard"),
    "lightning.devices.watch": _in_lightning("trainer.trainer"),
    "lightning.devices.watch_spawning": _in_lightning("strategies.launchers.multiprocessing"),
    "lightning.hyperparameters.watch": _in_lightning("trainer.trainer"),
    "lightning.hyperparameters.watch_cli": _in_lightning("cli"),
    "keras.watch_steps": ["keras.src.optimizers.base_optimizer"],
    "keras.watch_early_stopping": ["keras.src.callbacks.early_stopping"],
    "keras.watch_callbacks": ["keras.src.callbacks.callback_list"],
    "keras.watch_history": ["keras.src.callbacks.history"],
    "keras.watch_model": ["keras.src.models.model"],
    "keras.watch_tensorboard": ["keras.src.callbacks.tensorboard"],
    "tensorboard.watch": ["torch.utils.tensorboard.writer", "tensorboardX.writer"],
    "mlflow.watch_client": ["mlflow.tracking._tracking_service.client"],
    "mlflow.watch_stores": ["mlflow.tracking._tracking_service.registry"],
    "mlflow.watch_fluent": ["mlflow.tracking.fluent"],
    "sklearn.watch": ["sklearn.model_selection._split"],
    "searches.watch_optuna": ["optuna.study.study"],
    "searches.watch_trainer": ["transformers.hyperparameter_search"],
    "searches.watch_ray": ["ray._private.worker"],
    "wandb.sweeps.watch_runs": ["wandb.sdk"],
    "wandb.sweeps.replace_agent": ["wandb.wandb_agent"],
    "source_lines.watch_linecache": ["linecache"],
    "shutil_and_subprocess.watch_subprocess": ["subprocess"],
    "shutil_and_subprocess.watch_rmtree": ["shutil"],
    "data_reads.watch_copies": ["shutil"],
    "data_reads.watch_datasets": ["datasets.data_files"],
    "c_files.watch_sentencepiece": ["sentencepiece"],
    "c_files.watch_tokenizers": ["tokenizers.implementations.base_tokenizer"],
    "c_files.watch": list(c_file_openers.FUNCTIONS),
    "data_reads.watch_sqlite": ["sqlite3"],
}
#: These are only for a job, which may turn out to run a search of its own.
_HOOKS_OF_JOBS = {
    "fork_points.watch_variables": ["os"],
    "fork_points.watch_connections": ["socket"],
    "fork_points.watch_driver": ["ctypes"],
    "fork_points.watch_torch": ["torch.cuda"],
    "fork_points.watch_accelerate": ["accelerate.state"],
    "searches.widen_tokenizers_pool": ["tokenizers"],
    "fork_points.after_import": ["tensorflow", "jax", "polars", "cupy"],
}
_by_module: dict[str, list[str]] = {}
#: Notes on hooks that do not fit the installed version of their library.
_incompatible: list[str] = []
_is_in_trial = False


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for hook, modules in _HOOKS.items():
        for name in modules:
            _register(hook, name)
    if reader.current.folders:
        from hpd.trial.integrations import source_lines

        source_lines.wrap_printers()
    atexit.register(send_uncaught_exception)


def _register(hook: str, name: str) -> None:
    _by_module.setdefault(name, []).append(hook)
    if module := sys.modules.get(name):  # a .pth file or the template has imported it
        _attach(hook, module)


def enter_trial() -> None:
    """Called in every Python process of an attempt, once it has the attempt's variables."""
    global _is_in_trial
    group, local_rank = os.environ.get("HPD_GROUP"), os.environ.get("LOCAL_RANK", "0")
    if group and local_rank != "0" and "NODE_RANK" in os.environ:
        os.environ.setdefault("RANK", local_rank)  # Lightning's launcher leaves it out
    rank = os.environ.get("RANK", "")
    if group and rank.isdigit() and "HPD_RANK_JOINED" not in os.environ:
        from hpd.trial import rank_setup

        rank_setup.join(group, rank)
    elif "HPD_CHANNEL" in os.environ:
        faulthandler.register(ALL_STACKS, 2)
    if os.environ.get("HPD_GPUS"):
        from hpd.trial import visible_devices

        visible_devices.confine()
    if "[[], true]" in os.environ.get("HPD_ROUTES", ""):  # a searched parameter has no place
        from hpd.trial import parameter_receipts

        atexit.register(parameter_receipts.check_unplaced)
    if "HPD_RANDOM_STATE" in os.environ:
        from hpd.trial.randomness import seeding

        seeding.enter()
        may_resume = os.environ.get("HPD_RESUME") or os.environ.get("HPD_ATTEMPT", "0") != "0"
        if seeding.current and may_resume:
            _register("torch.resume.watch", "torch")
    if "HPD_SEARCH" in os.environ:
        from hpd.trial.intercept import script_start

        script_start.enter(_enter_forked_trial)
        for hook, modules in _HOOKS_OF_JOBS.items():
            for name in modules:
                _register(hook, name)
    _is_in_trial = True
    _note_incompatible()


def _enter_forked_trial() -> None:
    enter_trial()
    atexit.register(send_uncaught_exception)


def _note_incompatible() -> None:
    """A template has nobody to tell, so each of its trials does."""
    for text in _incompatible if _is_in_trial else ():
        from hpd.trial import channel

        channel.note(text.partition(" (")[0], text)


def send_uncaught_exception() -> None:
    """The output would not do, as it may hold handled tracebacks, or a message of many pages."""
    error = getattr(sys, "last_value", None)
    if error is None:
        return
    try:
        import traceback

        from hpd.trial import channel, wire
        from hpd.trial.external_errors import is_external

        lines = traceback.format_exception_only(type(error), error)
        text = "".join(x for x in lines if x[0] != " ")[:2000]
        channel.tell(wire.Uncaught(text, is_external(error)))
    except Exception:  # the script may have shadowed or broken any module
        pass


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _by_module:
            spec = self._ask_others(name, path)
            if spec is not None and spec.loader is not None:  # else it is a plain folder
                _run_after_loading(spec, _by_module[name])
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
    file, _, function = hook.rpartition(".")
    try:
        getattr(__import__(f"{__name__}.{file}", fromlist=[function]), function)(module)
    except AttributeError as error:
        # Python takes a module whose hooks are running for one in a circle of imports.
        lack = str(error).removeprefix("partially initialized ").partition(" (most likely")[0]
        _incompatible.append(
            f"hpd cannot attach to this version of {module.__name__} ({lack}), so it runs as it "
            "would without hpd. See the versions that fit in docs/libraries.md."
        )
        _note_incompatible()
