"""Write the files beside this script with megatron-core's own builder (0.16.1).

pip install --no-deps megatron-core && python tests/data/tokens/megatron/write.py
"""

from pathlib import Path

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

# Documents, each a list of sequences. In the byte vocabulary BOS is 256 and EOS 257.
CORPORA = {
    "narrow": (
        np.uint16,
        [[[97, 98, 257]], [[99], [100, 101]], [[256, 102]], [], [[256, 103, 257]]],
    ),
    "wide": (np.int32, [[[97, 70_000, 257]], [[98]]]),
}

for name, (dtype, documents) in CORPORA.items():
    prefix = Path(__file__).parent / name
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        for sequence in sequences:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
