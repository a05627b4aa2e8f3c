"""What `hpd start` was asked to manage."""

from msgspec import Struct


class Options(Struct, frozen=True):
    gpus: str | None = None
    cpus: int | None = None
    simulate_gpus: str | None = None

    def words(self) -> list[str]:
        given = {name: getattr(self, name) for name in self.__struct_fields__}
        return [f"--{name.replace('_', '-')}={x}" for name, x in given.items() if x is not None]
