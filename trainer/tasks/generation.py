"""Reads the harness's `generation_kwargs`, which it would hand to transformers' `generate`."""

from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from ...data.errors import DataError
from ...data.schema import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section
from ..errors import did_you_mean
from ..inference.requests import Decoding
from .config import Options

# The harness takes the first of these that is given.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class GenerationKwargs(Section):
    until: tuple[str, ...] = ()
    max_gen_toks: PositiveInt = 256
    do_sample: bool | None = None
    temperature: NonNegativeFloat = 0.0
    top_k: NonNegativeInt = 50  # transformers' default; 0 is no limit
    top_p: Annotated[PositiveFloat, Field(le=1)] = 1.0
    min_p: Annotated[NonNegativeFloat, Field(le=1)] = 0.0
    repetition_penalty: PositiveFloat = 1.0
    num_beams: PositiveInt = 1

    @field_validator("until", mode="before")
    @classmethod
    def _from_one_text(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def decoding(self) -> Decoding:
        if self.do_sample is False or not self.temperature:
            return Decoding(repetition_penalty=self.repetition_penalty)
        return Decoding(
            self.temperature, self.top_k or None, self.top_p, self.min_p, self.repetition_penalty
        )


def merged_generation_kwargs(own: Options, given: Options) -> Options:
    if given.keys() & _LENGTH_KEYS:
        own = {key: value for key, value in own.items() if key not in _LENGTH_KEYS}
    merged = own | given
    if given.get("temperature") and merged.get("do_sample") is False:
        raise DataError(
            "generation_kwargs.temperature does nothing while do_sample is false; "
            "set do_sample: true beside it, or remove it"
        )
    return merged


def read_generation_kwargs(given: Options, seq_len: int) -> GenerationKwargs:
    keys = {key: value for key, value in given.items() if value is not None}
    if lengths := [keys.pop(key) for key in _LENGTH_KEYS if key in keys]:
        keys["max_gen_toks"] = lengths[0]
    known = list(GenerationKwargs.model_fields)
    for key in keys:
        if key not in known:
            hint = did_you_mean(str(key), known) or f"; the options are {', '.join(known)}"
            raise DataError(f"generation_kwargs.{key} is not supported{hint}")
    try:
        kwargs = GenerationKwargs.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise DataError(
            f"generation_kwargs.{first['loc'][0]}: {first['msg']}, got {first['input']!r:.60}"
        ) from None
    if kwargs.num_beams > 1:
        raise DataError("beam search is not supported; set generation_kwargs: {num_beams: 1}")
    if kwargs.do_sample and not kwargs.temperature:
        raise DataError("generation_kwargs.do_sample needs a temperature above 0")
    if kwargs.max_gen_toks >= seq_len:
        raise DataError(
            f"an answer may take {kwargs.max_gen_toks:,} tokens, which leaves none of "
            f"data.seq_len, {seq_len:,}, for the question; lower generation_kwargs.max_gen_toks"
        )
    return kwargs
