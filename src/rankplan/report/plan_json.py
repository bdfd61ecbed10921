"""parallelism-plan.json and its schema."""

from typing import Any

import msgspec

from rankplan.spec.plan import PlanRecord

_SHORT_BYTES = 72  # a value up to this size stays on its key's line
_SPELLED_OUT = 24  # members of one list or mapping; the rest take one line each


def plan_json(record: PlanRecord) -> str:
    """Indented where people read it, and a line a record in the lists that grow with a cluster."""
    fields = msgspec.json.decode(msgspec.json.encode(record), type=dict[str, msgspec.Raw])
    job = bytes(fields.pop("job"))  # for programs, so it takes one line
    rest = _lay_out(msgspec.json.encode(fields), b"\n").removesuffix(b"\n}")
    return (rest + b',\n  "job": ' + job + b"\n}\n").decode()


def plan_schema() -> dict[str, Any]:
    """The JSON Schema of parallelism-plan.json."""
    # Through JSON, since msgspec leaves tuples in the defaults.
    schema = msgspec.json.decode(msgspec.json.encode(msgspec.json.schema(PlanRecord)))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "rankplan plan",
        **schema,
    }


def _lay_out(value: bytes, newline: bytes) -> bytes:
    """Splits encoded JSON one level at a time, so the bulk of a large plan is never parsed."""
    if len(value) <= _SHORT_BYTES or not value.startswith((b"{", b"[{", b'["')):
        return msgspec.json.format(value, indent=0)
    inner = newline + b"  "
    if value.startswith(b"{"):
        fields = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
        members = _members(list(fields.values()), inner)
        lines = [
            msgspec.json.encode(key) + b": " + member
            for key, member in zip(fields, members, strict=True)
        ]
    else:
        lines = _members(msgspec.json.decode(value, type=list[msgspec.Raw]), inner)
    return value[:1] + inner + (b"," + inner).join(lines) + newline + value[-1:]


def _members(values: list[msgspec.Raw], newline: bytes) -> list[bytes]:
    spelled = [_lay_out(bytes(value), newline) for value in values[:_SPELLED_OUT]]
    return spelled + [bytes(value) for value in values[_SPELLED_OUT:]]
