"""Serialises a data loader's state as JSON that, unlike a pickle, can run no code when loaded.

Python types are preserved. None, booleans, integers, finite floats, strings and lists are written
as plain JSON. Any other value becomes an object whose one key names its type: `{"tuple": [1, 2]}`.
"""

import io
import json
import math
from base64 import b64decode, b64encode
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.lib import format as npy

from .errors import CheckpointError


def dumps(value: Any) -> bytes:
    return json.dumps(_encode(value, "state")).encode()


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any, where: str) -> Any:
    def each(items: Iterable[Any]) -> list[Any]:
        return [_encode(item, f"{where}[{i}]") for i, item in enumerate(items)]

    kind = type(value)  # not isinstance: a subclass would come back as something else
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": b64encode(value).decode()}
    if kind is list:
        return each(value)
    if kind in (tuple, set, frozenset):
        return {kind.__name__: each(value)}
    if kind is deque:
        return {"deque": [each(value), value.maxlen]}
    if kind in (dict, OrderedDict):
        pairs = [[_encode(k, where), _encode(v, f"{where}[{k!r}]")] for k, v in value.items()]
        return {kind.__name__: pairs}
    if kind is torch.Tensor:
        data = safetensors.torch.save({"value": value.detach().cpu().contiguous()})
        return {"tensor": _encode(data, where)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return {"array" if kind is np.ndarray else "scalar": _encode(buffer.getvalue(), where)}
    name = "numpy array of objects" if kind is np.ndarray else kind.__qualname__
    raise CheckpointError(
        f"the data loader's {where} has type {name}; its state_dict() may hold only None, numbers, "
        "strings, bytes, lists, tuples, sets, deques, dicts, tensors and numpy arrays"
    )


def _decode(tagged: dict[str, Any]) -> Any:
    match list(tagged.items()):
        case [("float", str(text))]:
            return float(text)
        case [("bytes", str(text))]:
            return b64decode(text, validate=True)
        case [("tuple", list(items))]:
            return tuple(items)
        case [("set", list(items))]:
            return set(items)
        case [("frozenset", list(items))]:
            return frozenset(items)
        case [("deque", [list(items), maxlen])] if maxlen is None or len(items) <= maxlen:
            return deque(items, maxlen)
        case [("dict" | "OrderedDict" as tag, list(pairs))] if all(type(p) is list for p in pairs):
            return dict(pairs) if tag == "dict" else OrderedDict(pairs)
        case [("tensor", bytes(data))]:
            return safetensors.torch.load(data)["value"]
        case [("array", bytes(data))]:
            return _array(data)
        case [("scalar", bytes(data))] if (array := _array(data)).ndim == 0:
            return array[()]
    raise ValueError(f"unknown tag {list(tagged)}, or a value that does not fit it")


def _array(data: bytes) -> Any:
    file = io.BytesIO(data)
    # numpy allocates whatever the header asks for, before it finds the data missing. Versions 2
    # and 3 of its format differ only in how the names of fields are encoded.
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("an array's shape does not fit its bytes")
    return npy.read_array(io.BytesIO(data), allow_pickle=False)
