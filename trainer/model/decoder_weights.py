"""Reads the native decoder's weights from a pretrained model's files, one tensor at a time.

`hf/stored.py` does the same for a transformers model.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..errors import RunError
from .hf.files import tensors_in
from .names import hugging_face_name

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class PretrainedWeights:
    """A callable that reads one of the decoder's parameters, by name, from a pretrained model.

    The constructor checks the stored names and shapes against the decoder's, so that a mismatch is
    reported before any weight is loaded.
    """

    def __init__(self, model: str, shapes: Mapping[str, torch.Size]) -> None:
        found = self._stored = tensors_in(model, any_form=False)
        wanted = {hugging_face_name(name): shape for name, shape in shapes.items()}
        if _HEAD in found and _HEAD not in wanted:  # tied, and stored under either name or both
            if _EMBEDDING not in found:
                found[_EMBEDDING] = found.pop(_HEAD)
            elif found[_HEAD][...].equal(found[_EMBEDDING][...]):
                del found[_HEAD]
        extra = {name for name in found.keys() - wanted.keys() if not name.endswith(".inv_freq")}
        problems = [
            *(f"{name} is missing" for name in wanted if name not in found),
            *(f"{name} is extra" for name in sorted(extra)),
            *(
                f"{name} is {list(found[name].shape)}, not {list(shape)}"
                for name, shape in wanted.items()
                if name in found and found[name].shape != shape
            ),
        ]
        if problems:
            raise RunError(
                f'model.from_pretrained: {len(problems)} tensor(s) of "{model}" do not match its '
                f"config.json: {'; '.join(problems[:5])}"
            )

    def __call__(self, name: str) -> Tensor:
        return self._stored[hugging_face_name(name)][...]
