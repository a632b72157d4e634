"""Raw, NumPy, llm.c and Megatron token files, whole and damaged, against a plain reading."""

import io
import struct
from contextlib import nullcontext, suppress
from itertools import accumulate, pairwise
from unittest.mock import patch

import numpy as np

from heldout.data.errors import DataError
from heldout.data.tokens import token_files
from tests.data.helpers import BOS, EOS, read, tokens_of
from tests.fuzz.mutations import mutate_bytes

QUICK_CASES = 150
VOCABULARY = 300
MEGATRON_CODES = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}


def case(rng, folder):
    kind = rng.choice(["raw", "npy", "llm.c", "megatron"])
    files, options = WRITERS[kind](rng)
    is_damaged = rng.random() < 0.7
    if is_damaged:
        name = rng.choice(list(files))
        # Half of the damage is aimed at the header.
        cut = rng.choice([len(files[name]), 12 if kind == "llm.c" else 128])
        files[name] = mutate_bytes(rng, files[name][:cut]) + files[name][cut:]
    for name, data in files.items():
        (folder / name).write_bytes(data)

    expected = None
    with suppress(Exception) if is_damaged else nullcontext():
        expected = plainly_read(files, options)
    try:
        with patch.object(token_files, "_CHUNK", rng.choice([1, 3, 16, 1 << 18])):
            corpus = read(folder / next(iter(files)), vocab_size=VOCABULARY, **options)
    except DataError as error:
        assert is_damaged or not expected, error
        assert str(folder) in str(error), error
        raise
    assert tokens_of(corpus) == [[BOS, *document, EOS] for document in expected]
    assert all(0 <= token < VOCABULARY for document in expected for token in document)


def documents(rng, with_ends=True):
    ends = [([], []), ([BOS], []), ([], [EOS]), ([BOS], [EOS])] if with_ends else [([], [])]
    texts = [
        rng.choices(range(4, 128), k=rng.choice([0, 1, 2, 40])) for _ in range(rng.randrange(9))
    ]
    return [(end := rng.choice(ends))[0] + text + end[1] for text in texts]


def flat(rng, dtype):
    return np.array([token for document in documents(rng) for token in document], dtype)


def raw(rng):
    dtype = rng.choice(["uint16", "uint32", "int32", "int64"])
    return {"a.bin": flat(rng, dtype).tobytes()}, {"dtype": dtype}


def npy(rng):
    np.save(file := io.BytesIO(), flat(rng, rng.choice(["<u2", ">u2", "<i4", ">i8", "<u8"])))
    return {"a.npy": file.getvalue()}, {}


def llm_c(rng):
    magic, version, dtype = rng.choice([(20240520, 1, "<u2"), (20240801, 7, "<u4")])
    ids = flat(rng, dtype)
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    return {"a.bin": header + ids.tobytes()}, {}


def megatron(rng):
    dtype = rng.choice(list(MEGATRON_CODES))
    size, sequences, firsts = np.dtype(dtype).itemsize, [], [0]
    for document in documents(rng, with_ends=size > 1):
        cuts = sorted(rng.choices(range(len(document) + 1), k=rng.randrange(3)))
        sequences += [document[a:b] for a, b in pairwise([0, *cuts, len(document)])]
        firsts.append(len(sequences))
    lengths, count = list(map(len, sequences)), len(sequences)
    pointers = [size * place for place in accumulate([0, *lengths])][:-1]
    index = struct.pack(
        f"<9sQBQQ{count}i{count}q{len(firsts)}q",
        *(b"MMIDIDX\0\0", 1, MEGATRON_CODES[dtype], count, len(firsts)),
        *(*lengths, *pointers, *firsts),
    )
    ids = np.array([token for sequence in sequences for token in sequence], dtype)
    return {"a.bin": ids.tobytes(), "a.idx": index}, {}


WRITERS = {"raw": raw, "npy": npy, "llm.c": llm_c, "megatron": megatron}


def plainly_read(files, options):
    if "a.idx" in files:
        return list(filter(None, megatron_documents(files["a.idx"], files["a.bin"])))
    (data,) = files.values()
    if options:
        ids = np.frombuffer(data, options["dtype"])
    elif "a.npy" in files:
        ids = np.load(io.BytesIO(data))
    else:
        _, version, count = struct.unpack_from("<3i", data)
        ids = np.frombuffer(data, {1: "<u2", 7: "<u4"}[version], count, 1024)
    found = [[]]
    for token in ids.tolist():
        found.append([]) if token in (BOS, EOS) else found[-1].append(token)
    return list(filter(None, found))


def megatron_documents(index, data):
    _, _, code, count, boundaries = struct.unpack_from("<9sQBQQ", index)
    values = struct.unpack_from(f"<{count}i{count}q{boundaries}q", index, 34)
    dtype = next(name for name, number in MEGATRON_CODES.items() if number == code)
    for first, stop in pairwise(values[2 * count :]):
        parts = [
            np.frombuffer(data, dtype, values[k], values[count + k]) for k in range(first, stop)
        ]
        document = [token for part in parts for token in part.tolist()]
        document = document[document[:1] == [BOS] :]
        yield document[: len(document) - (document[-1:] == [EOS])]
