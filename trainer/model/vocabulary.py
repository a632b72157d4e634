"""Adds a recipe's tokens to the tokenizer, and works out which rows the weights lack for them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ...checkpointing.checkpoint import Checkpoint
from ...data.errors import DataError
from ...data.tokens.tokenizer import Tokenizer
from .pretrained import read_config, text_part
from .saved import MODEL_FOLDER, WeightSource
from .spec import saved_tokenizer, tokenizer_for

log = logging.getLogger(__name__)


class Vocabulary:
    """The tokenizer once all tokens are added, and the ids of those that this recipe adds."""

    def __init__(self, original: Tokenizer, earlier: Sequence[str], own: Sequence[str]) -> None:
        """`earlier` are the tokens that a checkpoint has added, and `own` are the recipe's."""
        self.tokens = tuple(dict.fromkeys([*earlier, *own]))
        self.tokenizer = original.with_tokens(self.tokens)
        self.ids = self._ids_of(own)

    def _ids_of(self, tokens: Sequence[str]) -> tuple[int, ...]:
        return tuple(sorted({i for i in map(self.tokenizer.id_of, tokens) if i is not None}))

    def weights(self, config: Mapping[str, Any], known: Tokenizer, **place: Any) -> WeightSource:
        """Describes the weights at `place`, whose rows are for the tokens of `known`."""
        rows = config.get("vocab_size") or 0
        new = range(min(known.vocab_size, rows), max(self._ids_of(self.tokens), default=-1) + 1)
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


def warn_if_unrelated(tokenizer: Tokenizer, model: str, config: dict[str, Any]) -> None:
    """Warns if `tokenizer` numbers its tokens otherwise than the pretrained model's own does."""
    try:
        own = tokenizer_for(model, config).vocabulary()
    except DataError:  # it comes with none
        return
    share = len(own.items() & tokenizer.vocabulary().items()) / len(own)
    if share < 0.95:  # an instruction-tuned sibling may rename some reserved tokens
        log.warning(
            f"data.tokenizer has only {share:.0%} of the model's own tokens at their ids, so the "
            "model will misread its input. To borrow just a template, set a source's chat_template"
        )
