"""What `hpd start` was asked to manage."""

from msgspec import Struct


class Options(Struct, frozen=True):
    gpus: str | None = None
    cpus: int | None = None
    simulate_gpus: str | None = None
    share_busy_gpus: bool = False

    def words(self) -> list[str]:
        given = {
            f"--{name.replace('_', '-')}": getattr(self, name) for name in self.__struct_fields__
        }
        return [
            name if x is True else f"{name}={x}"
            for name, x in given.items()
            if x not in (None, False)
        ]
