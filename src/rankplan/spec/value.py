"""What all values share."""

import msgspec


class Value(msgspec.Struct, frozen=True):
    """A frozen record. Change one with `msgspec.structs.replace`."""


class Default(Value, frozen=True):
    """A figure that the user did not give, so that the plan can print it as an assumption."""

    key: str  # as the job file spells it, such as "serve.decode_batch"
    value: str
    why: str = ""
