"""Holds the daemon's options, which come from `hpd start` or else from config.toml."""

from msgspec import Struct
from msgspec.structs import asdict, replace


class Options(Struct, frozen=True, omit_defaults=True):
    gpus: str | None = None
    cpus: int | None = None
    simulate_gpus: str | None = None
    share_busy_gpus: bool | None = None
    min_free_disk: str | None = None
    ray: str | None = None
    node_timeout: str | None = None
    trust_network: bool | None = None

    def given(self) -> dict[str, str | int | bool]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def over(self, other: "Options") -> "Options":
        return replace(other, **self.given())

    def differ_from(self, other: "Options") -> bool:
        """Whether an option that is given here has another value in `other`."""
        return any((x or None) != (getattr(other, k) or None) for k, x in self.given().items())

    def words(self) -> list[str]:
        flags = {name.replace("_", "-"): value for name, value in self.given().items()}
        return [
            f"--{'' if x else 'no-'}{name}" if isinstance(x, bool) else f"--{name}={x}"
            for name, x in flags.items()
        ]
