"""What a live view asks to be shown, and the updates that it gets."""

from msgspec import Struct

from hpd.protocol.views import PoolView


class Focus(Struct, omit_defaults=True):
    pass


class Update(Struct):
    pool: PoolView
