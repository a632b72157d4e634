"""Works out which rows the further tensors in a user's batch belong to.

Most have an entry for each token or for each row. Images are harder: a processor lists those of all
rows together, and Qwen's flattens their patches too. They are in the order of their tokens, so the
places of the image tokens say whose they are.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .extras import ExtraPiece, Extras

_MARKS = ("mm_token_type_ids", "token_type_ids")  # a processor sets these to 1 at an image's tokens
_GRID = "image_grid_thw"


def extras_of(
    values: Mapping[str, Any], inputs: Tensor, width: int, image_token_id: int | None
) -> Extras:
    """Divides `values` among the rows of `inputs`, of which the model gets `width` columns."""
    if not len(inputs):
        return Extras()
    converted = {name: _tensor(value) for name, value in values.items() if not _is_text(value)}
    tensors = {name: value for name, value in converted.items() if isinstance(value, Tensor)}
    places = _image_places(tensors, inputs, image_token_id)
    patches = tensors[_GRID].prod(1).tolist() if places and _has_grid(tensors) else []
    pieces: list[ExtraPiece] = []
    for name, value in converted.items():
        pieces += _pieces(name, value, inputs, width, places, patches)
    return Extras(tuple(pieces))


def _pieces(
    name: str,
    value: Tensor | str,
    inputs: Tensor,
    width: int,
    places: list[list[int]] | None,
    patches: list[int],
) -> Iterator[ExtraPiece]:
    """Yields copies, as a loader may reuse its tensors, and a pickled view holds all of one."""
    of_images = "pixel" in name or "image" in name
    whole = "video" in name or (of_images and places is None)
    if isinstance(value, str):
        yield ExtraPiece(name, "items", value, rows=len(inputs))
    elif value.shape[:2] == inputs.shape and name not in ("pixel_values", _GRID):
        for row, entries in enumerate(value):
            yield ExtraPiece(name, "tokens", entries[:width].clone(), row, 0)
    elif of_images and not whole and places and len(value) in (len(places), sum(patches)):
        parts = value.split(1) if len(value) == len(places) else value.split(patches)
        for part, (row, *column) in zip(parts, places, strict=True):
            yield ExtraPiece(name, "items", part.clone(), row, *column)
    elif len(value) == len(inputs) and not whole:
        for row, entry in enumerate(value.split(1)):
            yield ExtraPiece(name, "items" if of_images else "row", entry.clone(), row)
    else:
        yield ExtraPiece(name, "items", value.clone(), rows=len(inputs))


def _image_places(
    tensors: Mapping[str, Tensor], inputs: Tensor, image_token_id: int | None
) -> list[list[int]] | None:
    """Returns each image's row and, if it is known, its first column. None if they are unclear."""
    if _has_grid(tensors):
        sizes = tensors[_GRID].prod(1)
    elif "pixel_values" in tensors and len(tensors["pixel_values"]):
        sizes = torch.ones(len(tensors["pixel_values"]), dtype=torch.int64)
    else:
        return []
    marks = [tensors[n] == 1 for n in _MARKS if n in tensors and tensors[n].shape == inputs.shape]
    if image_token_id is not None:
        marks.insert(0, inputs == image_token_id)
    if not marks or not marks[0].any():
        one_each = len(sizes) == len(inputs) and not _has_grid(tensors)
        return [[row] for row in range(len(inputs))] if one_each else None
    if tensors.get("pixel_values", sizes).ndim == 5 and "image_sizes" not in tensors:
        # [rows, images, channels, height, width], in which a row's missing images are padding.
        return [[row] for row in range(len(inputs))] if len(sizes) == len(inputs) else None
    starts = marks[0].clone()
    starts[:, 1:] &= ~marks[0][:, :-1]
    if starts.sum() == len(sizes):
        return starts.nonzero().tolist()
    # Some images have nothing between them. Each has tokens in proportion to its patches.
    tokens = marks[0].nonzero()
    if "image_sizes" in tensors or (sizes * len(tokens) % sizes.sum()).any():
        return None
    firsts = tokens[(sizes.cumsum(0) - sizes) * len(tokens) // sizes.sum()]
    return firsts.tolist() if starts[tuple(firsts.T)].sum() == starts.sum() else None


def _has_grid(tensors: Mapping[str, Tensor]) -> bool:
    grid = tensors.get(_GRID, torch.zeros(0))
    return grid.ndim == 2 and grid.dtype == torch.int64 and bool(len(grid) and (grid > 0).all())


def _is_text(value: Any) -> bool:
    """Whether a value is a note for people, such as a URL for each row."""
    if isinstance(value, list | tuple):
        return all(map(_is_text, value))
    return value is None or isinstance(value, str | bytes)


def _tensor(value: Any) -> Tensor | str:
    """Returns the value as a tensor on the host, or else the reason why it cannot be one."""
    try:
        tensor = torch.as_tensor(value)
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError):
        return f"it is a {type(value).__name__} that does not make one tensor"
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_complex():
        return "it is not a dense tensor of real numbers"
    if not tensor.ndim:
        return "it is one number for the whole batch; give one for each row"
    return tensor.detach().cpu()
