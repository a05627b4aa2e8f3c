# mypy sees the messages of hpd.trial.wire as the Structs that protocol.wire_structs makes of them.
# So one definition is checked against both the trial's code and the daemon's.

from msgspec import Struct

from hpd.protocol.spec import Objective as Objective

class Record(Struct, frozen=True): ...
class Message(Record, frozen=True): ...
class Row(Struct, frozen=True, order=True): ...
