"""Adds a recipe's tokens to the tokenizer, and works out which rows the weights lack for them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...checkpointing.checkpoint import Checkpoint
from ...data.tokens.tokenizer import Tokenizer
from .pretrained import read_config, text_part
from .saved import MODEL_FOLDER, WeightSource
from .spec import saved_tokenizer


class Vocabulary:
    def __init__(self, original: Tokenizer, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.tokenizer = original.with_tokens(tokens)
        self.ids = tuple(sorted({i for i in map(self.tokenizer.id_of, tokens) if i is not None}))

    def weights(self, config: Mapping[str, Any], known: Tokenizer, **place: Any) -> WeightSource:
        """Describes the weights at `place`, whose rows are for the tokens of `known`."""
        rows = config.get("vocab_size") or 0
        new = range(min(known.vocab_size, rows), max(self.ids, default=-1) + 1)
        bounds = (new.start, new.stop) if new else (0, 0)
        return WeightSource(vocab_size=rows, new_rows=bounds, **place)

    def weights_in(self, checkpoint: Checkpoint | None) -> WeightSource | None:
        """Describes a checkpoint's weights, if adding the tokens to its tokenizer gives ours."""
        folder = checkpoint and checkpoint.path / MODEL_FOLDER
        if not (self.tokens and folder and (folder / "config.json").exists()):
            return None
        known = saved_tokenizer(folder)
        if known.with_tokens(self.tokens).fingerprint != self.tokenizer.fingerprint:
            return None
        config = text_part(read_config(str(folder)))
        return self.weights(config, known, checkpoint=folder.parent.absolute())
