"""The trial that an objective is handed. What it is asked goes to the driver's real one."""

from __future__ import annotations

import sys
from typing import Any

from hpd.trial import channel
from hpd.trial.integrations.transformers import arguments as trainer_arguments
from hpd.trial.intercept import serialization
from hpd.trial.intercept.optuna_studies import Mirror, save_trial
from hpd.trial.intercept.trial_run import Run


def remote_trial(run: Run, study: Any) -> Any:
    """`study` becomes a view of the driver's."""
    _connect(run, study)
    chosen: dict[str, Any] = {}
    trainer_arguments.drawn = chosen

    def choose(name: str, value: Any) -> Any:
        chosen[name] = value
        run.show(chosen)
        return value

    def forward(method: str) -> Any:
        return lambda self, *given, **named: _write(run, method, given, named)

    def fetch(attribute: str) -> property:
        return property(lambda self: run.call("get", attribute))

    base: Any = sys.modules["optuna"].Trial

    class Trial(base):  # type: ignore[misc]
        number = run.call("get", "number")
        user_attrs, system_attrs = fetch("user_attrs"), fetch("system_attrs")
        datetime_start, constraints = fetch("datetime_start"), fetch("constraints")
        set_user_attr, set_system_attr = forward("set_user_attr"), forward("set_system_attr")
        set_constraint = forward("set_constraint")

        def __init__(self) -> None:
            self.study, self.storage, self._trial_id = study, study._storage, self.number

        @property
        def params(self) -> dict[str, Any]:
            return dict(chosen)

        @property
        def distributions(self) -> Any:
            return self.storage.get_trial(self.number).distributions

        def suggest_float(self, name: str, *given: Any, **named: Any) -> Any:
            return choose(name, run.call("suggest_float", (name, *given), named))

        def suggest_int(self, name: str, *given: Any, **named: Any) -> Any:
            return choose(name, run.call("suggest_int", (name, *given), named))

        def suggest_categorical(self, name: str, choices: Any) -> Any:
            choices = tuple(choices)
            value, at = run.call("suggest_categorical", (name, choices), {})
            is_scalar = value is None or isinstance(value, (int, float, str))
            return choose(name, value if is_scalar or at is None else choices[at])

        def report(self, value: Any, step: int) -> None:
            number = channel.as_number(value)
            _write(run, "report", (value if number is None else number, step), {})
            run.report(step, number)

        def should_prune(self) -> bool:
            return bool(run.call("should_prune", (), {}))

    return Trial()


def _connect(run: Run, study: Any) -> None:
    version = [-1]

    def fetch() -> Any:
        version[0], saved = run.call("mirror", version[0])
        return saved

    def forward(method: str) -> Any:
        return lambda *given, **named: _write(run, f"study.{method}", given, named)

    def write_through(method: str) -> Any:
        def write(place: int, *given: Any, **named: Any) -> None:
            template = given[0] if given else named.get("template_trial")
            if method == "create_new_trial" and template:
                _write(run, "add", (save_trial(template),), {})
            elif method.endswith(("_user_attr", "_system_attr")):
                _write(run, f"storage.{method}", (place, *given), named)
            else:
                raise RuntimeError(
                    f"An objective cannot call {method} on the script's study, which is in another "
                    "process. Do it in a callback, or submit with --no-intercept."
                )

        return write

    mirror = Mirror(fetch)
    mirror.forward = write_through
    mirror.show_in(study)
    for method in ("stop", "set_user_attr", "set_system_attr", "enqueue_trial"):
        setattr(study, method, forward(method))


def _write(run: Run, method: str, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Of a group of ranks, only the first is heard."""
    if not serialization.is_whole(serialization.encode((given, named))):
        text = (
            f"The objective gives {method} an object that is not plain data, so the script's study "
            "holds only its text. Save it under $HPD_TRIAL_DIR and pass the path, or submit with "
            "--no-intercept."
        )
        channel.note("not plain", text)
    if run.is_spokesman:
        run.call(method, given, named)
