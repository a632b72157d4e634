"""Carries tensors other than tokens, such as an image's pixels, along with the rows they belong to.

A model takes the pixels of a whole batch as one tensor, which does not say whose they are. But rows
are sliced, regrouped and unpacked on their way to the model. So each further tensor is kept as
pieces that know their place, and the pieces are joined only when a model asks for that tensor. A
tensor that cannot follow its rows is an error only then, as most models never ask.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import DataError

_UNDIVIDED = (
    "the batch was divided, and nothing says which rows each part of it belongs to. Yield one row "
    "at a time, or, for images, add the processor's mm_token_type_ids"
)


class ExtraPiece(NamedTuple):
    """The part of one further tensor that belongs to one place in a batch.

    Its kind says what the first axis of `value` runs over:
    - "tokens": the tokens of `row`, from `column` on;
    - "row": nothing, as it is the one entry of `row`;
    - "items": images or their patches. They belong to the document at `column`, or, if that is
      None, to `rows` whole rows together.
    """

    name: str
    kind: Literal["tokens", "row", "items"]
    value: Tensor | str  # a string says why a model cannot be given this tensor
    row: int = 0
    column: int | None = None
    rows: int = 1


@dataclass(frozen=True)
class Extras:
    """The further tensors of a batch, on the host. Each name's pieces are in reading order."""

    pieces: tuple[ExtraPiece, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.pieces)

    def names(self) -> set[str]:
        return {piece.name for piece in self.pieces}

    def of_rows(self, rows: range) -> "Extras":
        """Returns the extras of these rows, which are numbered from 0 again."""
        kept = []
        for piece in self.pieces:
            inside = [row for row in range(piece.row, piece.row + piece.rows) if row in rows]
            if len(inside) == piece.rows:
                kept.append(piece._replace(row=rows.index(piece.row)))
            elif inside:
                kept.append(_divided(piece)._replace(row=rows.index(inside[0]), rows=len(inside)))
        return Extras(tuple(kept))

    @staticmethod
    def concatenate(parts: Iterable[tuple["Extras", int]]) -> "Extras":
        """Joins the extras of consecutive batches, each given with its batch's number of rows."""
        pieces: list[ExtraPiece] = []
        first = 0
        for extras, rows in parts:
            pieces += (piece._replace(row=piece.row + first) for piece in extras.pieces)
            first += rows
        return Extras(tuple(pieces))

    def unpacked(self, documents: Sequence[tuple[int, int, int]]) -> "Extras":
        """Returns the extras once each (row, first column, length) of `documents` is a row."""
        by_row: dict[int, list[tuple[int, range]]] = {}
        for new_row, (row, first, length) in enumerate(documents):
            by_row.setdefault(row, []).append((new_row, range(first, first + length)))
        return Extras(tuple(part for piece in self.pieces for part in _unpacked(piece, by_row)))

    def joined(self, names: Collection[str], rows: int, width: int) -> dict[str, Tensor]:
        """Returns those of `names` that are here, as a model takes them for `[rows, width]`."""
        by_name: dict[str, list[ExtraPiece]] = {}
        for piece in self.pieces:
            if piece.name in names:
                by_name.setdefault(piece.name, []).append(piece)
        return {name: _joined(pieces, rows, width) for name, pieces in by_name.items()}


NO_EXTRAS = Extras()


def _divided(piece: ExtraPiece) -> ExtraPiece:
    return piece if isinstance(piece.value, str) else piece._replace(value=_UNDIVIDED)


def _unpacked(
    piece: ExtraPiece, by_row: dict[int, list[tuple[int, range]]]
) -> Iterator[ExtraPiece]:
    documents = [d for row in range(piece.row, piece.row + piece.rows) for d in by_row.get(row, ())]
    for row, columns in documents:
        if piece.column is None:
            whole = piece.kind == "row" or len(documents) == piece.rows == 1
            yield (piece if whole else _divided(piece))._replace(row=row, rows=1)
        elif piece.kind == "tokens":
            first = max(columns.start, piece.column)
            if len(
                value := piece.value[first - piece.column : max(0, columns.stop - piece.column)]
            ):
                yield piece._replace(value=value, row=row, column=first - columns.start)
        elif piece.column in columns:
            yield piece._replace(row=row, column=piece.column - columns.start)


def _joined(pieces: list[ExtraPiece], rows: int, width: int) -> Tensor:
    refusal, kind = f"the model takes a batch's {pieces[0].name}, but", pieces[0].kind
    values = []
    for piece in pieces:
        if isinstance(piece.value, str):
            raise DataError(f"{refusal} {piece.value}")
        values.append(piece.value)
    if len({(piece.kind, value.ndim) for piece, value in zip(pieces, values, strict=True)}) > 1:
        raise DataError(f"{refusal} it changes its form from one batch to the next")
    # Images may differ in size or in their number of tiles. Processors pad those with zeros too.
    shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
    leading = {"tokens": [rows, width], "row": [rows], "items": [sum(map(len, values))]}[kind]
    joined, end = torch.zeros(leading + shape, dtype=values[0].dtype), 0
    for piece, value in zip(pieces, values, strict=True):
        if kind == "tokens":
            place = joined[piece.row, piece.column :]
        else:
            place = joined[piece.row if kind == "row" else end :]
        place[tuple(map(slice, value.shape))] = value
        end += len(value)
    return joined
