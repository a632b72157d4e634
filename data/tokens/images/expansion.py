"""Has the processor expand a rendered conversation's placeholders, and keeps track of its replies.

The processor returns tokens, and does not say which are replies. So it is given the text with a
mark at each reply's bounds, and the text that it hands to its tokenizer is taken instead. That is
tokenised in one piece like any conversation, as what stands for an image may merge with a newline.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ...errors import RecordError
from ..chat.replies import Reply
from ..chat.template import CLOSE, OPEN, SPECIAL, any_special_token
from ..tokenizer import Tokenizer
from .processor import ImageProcessor, Processed

SPELLED_IMAGE = (
    "the text spells an image's token where there is no image; remove it, or set special_tokens: "
    "false if that is on"
)


class Expander:
    """Replaces each image's placeholder with the tokens that the processor gives that image."""

    def __init__(self, tokenizer: Tokenizer, processor: ImageProcessor) -> None:
        self._processor, self._special = processor, any_special_token(tokenizer)
        self._spelled = re.compile(f"({SPECIAL}?)({self._special.pattern})")
        self._image_id = processor.image_id
        self._token = None if self._image_id is None else tokenizer.decode([self._image_id])

    def expand(
        self, text: str, replies: Sequence[Reply], images: Sequence[bytes]
    ) -> tuple[str, list[Reply]]:
        """Returns the text and its replies, with the tokens of each image for its placeholder."""
        bounds = sorted({offset for reply in replies for offset in reply})
        pieces = (text[start:stop] for start, stop in pairwise([0, *bounds, len(text)]))
        # A spelling that must stay text is broken in two, so that the processor does not see it.
        plain = OPEN.join(
            self._spelled.sub(lambda m: m[2] if m[1] else m[2][0] + CLOSE + m[2][1:], piece)
            for piece in pieces
        )
        self._check_placeholders(plain, len(images))
        processed = self._processor.process(plain, images)
        _check_marks(processed)
        marked = self._special.sub(SPECIAL + r"\g<0>", processed.text).replace(CLOSE, "")
        expanded = marked.split(OPEN)
        moved = dict(zip(bounds, accumulate(map(len, expanded[:-1])), strict=True))
        return "".join(expanded), [Reply(*(moved[at] for at in reply)) for reply in replies]

    def _check_placeholders(self, text: str, images: int) -> None:
        placeholder = self._processor.placeholder
        if text.count(placeholder) < images:
            raise RecordError(
                f"the chat template writes {placeholder} for {text.count(placeholder)} of "
                f"{images} image(s); set chat_template to one that renders every image"
            )
        is_stray = self._token and self._token != placeholder and self._token in text
        if text.count(placeholder) > images or is_stray:
            raise RecordError(SPELLED_IMAGE)


def _check_marks(processed: Processed) -> None:
    """A row's per-token tensors are made from its ids, so each id must have one value."""
    ids = processed.ids.tolist()
    for name, marks in processed.per_token.items():
        if marks.ndim > 1 or len(set(zip(ids, marks.tolist(), strict=True))) > len(set(ids)):
            raise RecordError(
                f"the model's processor gives {name}, which depends on more than which tokens are "
                "an image's; to train this model on images, give the Trainer a loader of your own"
            )
