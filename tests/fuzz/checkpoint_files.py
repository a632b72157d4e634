"""Writes and reads a checkpoint's tensors, index and manifest without heldout's code."""

import hashlib
import json
import math
from itertools import pairwise, product

import numpy as np
import torch

from heldout.checkpointing import tagged

KINDS = {"F32": "<f4", "F64": "<f8", "F16": "<f2", "I32": "<i4", "I64": "<i8", "U8": "u1"}
LOADER_STATE = {
    "place": (3, 1.5, float("inf"), b"seed"),
    7: [{1}, frozenset({2}), np.arange(6).reshape(2, 3), np.float32(2), torch.ones(2)],
}
MODEL = {
    "adapter": {"r": 2, "lora_alpha": 4, "lora_dropout": 0, "target_modules": ["q"]}
    | {"fan_in_fan_out": False},
    "base": {"pretrained": "base", "vocab_size": 9, "new_rows": [9, 10]},
    "token_ids": [9],
}
RUN = {
    "identity": {"seed": 0, "data.train": "files"},
    "global_batch_size": 8,
    "behaviour": 3,
    "revisions": {"org/model": "0" * 40},
    "baseline": {"model": {"hidden_size": 8}, "checkpoint": "run", "runs": ["run"]},
}


def random_array(rng, shape, kind):
    values = [rng.randrange(250) for _ in range(math.prod(shape))]
    return np.array(values, KINDS[kind]).reshape(shape)


def write_checkpoint(rng, path, step):
    """Writes tensors that are cut into blocks at random, and returns them whole."""
    path.mkdir(parents=True)
    arrays, index, shards = {}, {}, {0: {}}
    for key in ("a", "b", "c"):
        shape = rng.choice([(), (5,), (4, 4), (4, 6), (2, 3, 2), (0, 3), (1,) * 24 + (2,)])
        kind = rng.choice(list(KINDS))
        arrays[key] = random_array(rng, shape, kind)
        cuts = [sorted({0, size, rng.choice([0, size // 2])}) for size in shape]
        index[key] = {"shape": list(shape), "dtype": kind, "chunks": []}
        for rank, box in enumerate(product(*map(pairwise, cuts))):
            shards.setdefault(rank, {})[key] = arrays[key][(*(slice(*span) for span in box), ...)]
            offsets, sizes = [start for start, _ in box], [end - start for start, end in box]
            index[key]["chunks"].append({"rank": rank, "offsets": offsets, "sizes": sizes})
    for rank, blocks in shards.items():
        write_shard(path / f"tensors-{rank:05d}.safetensors", blocks)
    (path / "tensors.json").write_text(json.dumps(index))
    (path / "state.json").write_text(json.dumps({"step": step, "evaluated": ["a"]}))
    (path / "run.json").write_text(json.dumps(RUN))
    (path / "model.json").write_text(json.dumps(MODEL))
    (path / "rank-00000.json").write_bytes(tagged.dumps(LOADER_STATE))
    seal(path, step)
    return arrays


def write_shard(path, arrays):
    header, data, names = {}, b"", {np.dtype(kind): name for name, kind in KINDS.items()}
    for key, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        span = [len(data), len(data) + array.nbytes]
        header[key] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    path.write_bytes(with_header(json.dumps(header).encode(), data))


def with_header(header, data):
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data


def split_shard(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def read_shard(path):
    header, data = split_shard(path)
    return {
        key: np.frombuffer(data[slice(*e["data_offsets"])], KINDS[e["dtype"]]).reshape(e["shape"])
        for key, e in header.items()
        if key != "__metadata__" and e["dtype"] in KINDS
    }


def assemble(path):
    """Returns the tensors that the files describe. Fails unless they describe each element once."""
    arrays = {}
    for key, entry in json.loads((path / "tensors.json").read_bytes()).items():
        shape = [int(size) for size in entry["shape"]]
        arrays[key], writes = np.zeros(shape, KINDS[entry["dtype"]]), np.zeros(shape, int)
        for chunk in entry["chunks"]:
            offsets, sizes = ([int(n) for n in chunk[field]] for field in ("offsets", "sizes"))
            block = read_shard(path / f"tensors-{int(chunk['rank']):05d}.safetensors")[key]
            assert (list(block.shape), block.dtype) == (sizes, arrays[key].dtype)
            assert min(offsets, default=0) >= 0
            box = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            arrays[key][box] = block
            writes[box] += 1
        assert (writes == 1).all()
    return arrays


def seal(path, step, change=lambda body: body):
    files = {
        file.name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for file in sorted(path.iterdir())
        if file.name != "manifest.json"
        for content in [file.read_bytes()]
    }
    body = change({"format_version": 1, "step": step, "files": files})
    if isinstance(body, dict):
        body["sha256"] = hashlib.sha256(json.dumps(body).encode()).hexdigest()
    (path / "manifest.json").write_text(json.dumps(body, indent=2) + "\n")
