"""Values to JSON and back. Reading checks every type, and raises ValueError.

Arrays stay arrays until `as_json` writes them, as base64.
"""

import base64
import json
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from panelglm._estimation.covariance import REFERENCES, Reference
from panelglm._rows import whole

AT_ONCE = 3 * 2**14  # numbers; with a multiple of three, base64 pads only the last piece


class Codec(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def check(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _typed(value: Any, kind: type) -> Any:
    check(type(value) is kind, f"found {type(value).__name__} in place of {kind.__name__}")
    return value


def _read_integer(value: Any) -> int:
    check(abs(_typed(value, int)) < 2**40, "a count is too large")
    return int(value)


TEXT = Codec(str, lambda value: _typed(value, str))
FLAG = Codec(bool, lambda value: _typed(value, bool))
INTEGER = Codec(int, _read_integer)
NUMBER = Codec(
    lambda value: float(value) if math.isfinite(value) else str(float(value)),
    lambda value: float(value) if value in ("nan", "inf", "-inf") else _typed(value, float),
)
# Observations and their degrees of freedom, which frequencies may make huge or fractional.
COUNT = Codec(
    lambda value: whole(float(value)),
    lambda value: whole(value if isinstance(value, float) else float(_typed(value, int))),
)


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else codec.write(value),
        lambda value: None if value is None else codec.read(value),
    )


def text_or(codec: Codec) -> Codec:
    return Codec(
        lambda value: value if isinstance(value, str) else codec.write(value),
        lambda value: value if isinstance(value, str) else codec.read(value),
    )


def sequence(codec: Codec, kind: type = tuple) -> Codec:
    return Codec(
        lambda values: [codec.write(value) for value in values],
        lambda values: kind(codec.read(value) for value in _typed(values, list)),
    )


def mapping(codec: Codec) -> Codec:
    return Codec(
        lambda values: {key: codec.write(value) for key, value in values.items()},
        lambda values: {key: codec.read(value) for key, value in _typed(values, dict).items()},
    )


def record(make: Callable[..., Any], **fields: Codec) -> Codec:
    return Codec(
        lambda value: {name: codec.write(getattr(value, name)) for name, codec in fields.items()},
        lambda value: make(**{name: codec.read(value[name]) for name, codec in fields.items()}),
    )


def as_json(content: Any) -> Iterator[bytes]:
    """JSON with arrays as base64, in pieces, so that no large array is ever copied whole."""
    arrays, mark = list[np.ndarray](), uuid.uuid4().hex

    def set_aside(array: object) -> str:
        assert isinstance(array, np.ndarray)
        arrays.append(array)
        return mark

    text = json.dumps(content, allow_nan=False, separators=(",", ":"), default=set_aside)
    *before, last = text.split(mark)
    for own, array in zip(before, arrays, strict=True):
        yield own.encode()
        for first in range(0, array.size, AT_ONCE):
            yield base64.b64encode(array.flat[first : first + AT_ONCE].tobytes())
    yield last.encode() + b"\n"


def _from_text(text: Any, dtype: str) -> Any:
    return np.frombuffer(base64.b64decode(TEXT.read(text), validate=True), dtype)


def _read_floats(value: Any) -> Any:
    shape, values = sequence(INTEGER).read(value["shape"]), _from_text(value["base64"], "<f8")
    check(len(shape) <= 3 and math.prod(shape) == len(values), "an array has the wrong length")
    return values.astype(np.float64).reshape(shape)


def _write_mask(mask: Any) -> dict[str, Any]:
    return {"length": len(mask), "base64": None if mask.all() else np.packbits(mask)}


def _read_mask(value: Any) -> Any:
    length = INTEGER.read(value["length"])
    if value["base64"] is None:
        return np.broadcast_to(True, length)
    bits = _from_text(value["base64"], "u1")
    check(length >= 0 and len(bits) == (length + 7) // 8, "a mask has the wrong length")
    return np.unpackbits(bits, count=length).view(bool)


FLOATS = Codec(
    lambda array: {"shape": list(np.shape(array)), "base64": np.asarray(array, "<f8")},
    _read_floats,
)
MASK = Codec(_write_mask, _read_mask)


def _write_reference(reference: Reference) -> dict[str, Any]:
    numbers = {field.name: getattr(reference, field.name) for field in fields(reference)}  # type: ignore[arg-type]
    numbers = {name: own for name, own in numbers.items() if own is not None}
    return {"kind": reference.name, "numbers": mapping(FLOATS).write(numbers)}


REFERENCE = Codec(
    _write_reference,
    lambda value: REFERENCES[TEXT.read(value["kind"])](**mapping(FLOATS).read(value["numbers"])),
)
