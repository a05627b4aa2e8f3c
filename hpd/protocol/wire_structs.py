"""The messages of hpd.trial.wire as msgspec Structs, for the daemon.

Each class there has a Struct of the same name and fields here. Import them from this module: mypy
takes the two for one, but only these can be decoded and stored.
"""

# ruff: noqa: F403, F405
from typing import TYPE_CHECKING, Any, Literal

from msgspec import NODEFAULT, Struct, defstruct

from hpd.protocol.spec import EarlyTerminate, Objective, Pbt
from hpd.trial import structs, wire


def _as_struct(kind: Any) -> type[Struct]:
    def default(name: str) -> Any:
        value = kind.defaults.get(name, NODEFAULT)
        return globals()[type(value).__name__]() if isinstance(value, structs.Row) else value

    return defstruct(
        kind.__name__,
        [(name, annotation, default(name)) for name, annotation in kind.fields.items()],
        module=__name__,  # where the annotations, which are text, are looked up
        tag=str.lower if issubclass(kind, structs.Message) else None,
        array_like=issubclass(kind, structs.Row),
        frozen=True,
    )


if TYPE_CHECKING:
    from hpd.trial.wire import *
else:
    Pick = eval(wire.Pick, {"Literal": Literal})
    for _name, _kind in vars(wire).items():
        if _kind in (int, float, str):
            globals()[_name] = _kind
        elif isinstance(_kind, type) and _kind.__module__ == wire.__name__:
            globals()[_name] = _as_struct(_kind)


class Policy(Struct, frozen=True):
    """What a Ray scheduler comes to."""

    early_terminate: EarlyTerminate | None = None
    pbt: Pbt | None = None
    judged_by: Objective | None = None


OfDriver = Searching | Wanted | Returning
Entry = (
    Start
    | Report
    | Summary
    | Fault
    | Retract
    | Checkpoint
    | Note
    | Usage
    | Stage
    | OutOfMemory
    | Exit
    | OfDriver
    | Chosen
    | Concluded
    | InPlace
    | Resumed
    | Pausing
    | Asking
)
