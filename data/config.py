"""The `data` section of a recipe, and the sources that it and the validation sets name."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from .schema import Name, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section

MAX_SEQ_LEN = 2**24

Format = Literal["json", "csv", "tsv", "parquet", "arrow", "text", "megatron", "tokens"]
NonEmpty = Annotated[str, Field(min_length=1)]
Delimiter = Annotated[str, Field(pattern=r'^[^"\r\n]$')]
Separator = Annotated[str, Field(pattern=r"^[^\r\n]*\S[^\r\n]*$")]
FieldNames = Annotated[tuple[NonEmpty, ...], Field(min_length=1)]

_RECORDS = ("json", "csv", "tsv", "parquet", "arrow")
_FORMATS_OF_OPTION: dict[str, tuple[str, ...]] = {
    "split_by": _RECORDS,
    "text_field": _RECORDS,
    "messages_field": _RECORDS,
    "prompt_field": _RECORDS,
    "completion_field": _RECORDS,
    "chat_template": _RECORDS,
    "special_tokens": (*_RECORDS, "text"),
    "delimiter": ("csv", "tsv"),
    "quoted": ("csv", "tsv"),
    "documents": ("text",),
    "separator": ("text",),
    "dtype": ("tokens",),
}
_RIVALS = {
    "text_field": ("messages_field", "prompt_field", "completion_field", "chat_template"),
    "messages_field": ("prompt_field", "completion_field"),
    "documents": ("separator",),
}


def _step(key: object) -> object:
    """Reads a schedule's key as a number, since a recipe's keys are text."""
    try:
        number = float(str(key))
    except ValueError:
        raise ValueError(
            f"{key!r:.40} is not a step; write a schedule as {{0: 0, 800: 0.5}}, with a space "
            "after each colon"
        ) from None
    return int(number) if number.is_integer() else key


def _as_schedule(weight: float | dict[int, float] | None) -> Mapping[int, float | None]:
    return weight if isinstance(weight, dict) else {0: weight}


def as_strings(paths: Any) -> tuple[Any, ...]:
    """Reads the value of a `path` key, which is one path or a list of them."""
    listed = paths if isinstance(paths, list | tuple) else [paths]
    return tuple(str(path) if isinstance(path, Path) else path for path in listed)


def format_named(name: Any) -> Any:
    """Reads the value of a `format` key, which may be spelled as the format's extension."""
    return {"jsonl": "json", "txt": "text"}.get(name, name) if type(name) is str else name


class Source(Section):
    """Files that hold documents, and how to read them."""

    path: Annotated[tuple[NonEmpty, ...], Field(min_length=1)]
    """Files, globs or folders, read in this order."""
    weight: NonNegativeFloat | dict[NonNegativeInt, NonNegativeFloat] | None = None
    """Its share of a blend, relative to the others, or `{STEP: weight}`. 0 rests the source."""
    holdout: PositiveFloat | None = None
    """Training documents to hold out as a validation set: a fraction below 1, or else a count."""
    split_by: NonEmpty | None = None
    """A field to split the documents by; each of its values becomes a validation set."""
    format: Format | None = None
    """How to read the files; by default their extensions decide."""
    text_field: NonEmpty | FieldNames | None = None
    """The field that holds the text, `text` by default, or a list of fields to join."""
    messages_field: NonEmpty | None = None
    """The field that holds a conversation; `messages` or `conversations` by default."""
    prompt_field: NonEmpty | FieldNames | None = None
    """The field that holds a prompt, `prompt` by default, or a list of fields to join."""
    completion_field: NonEmpty | None = None
    """The field that holds the reply to the prompt, `completion` by default."""
    chat_template: NonEmpty | Literal[False] | None = None
    """A Jinja template, as text or a file, that replaces the tokenizer's; false for none."""
    special_tokens: bool | None = None
    """Whether text that spells a special token becomes it; by default no, with a warning."""
    delimiter: Delimiter | None = None
    """The character between the cells of a table; by default its header decides."""
    quoted: bool | None = None
    """False for a table in which `"` is an ordinary character."""
    documents: Literal["file", "paragraph", "line"] | None = None
    """What one document is in a text file; the whole file by default."""
    separator: Separator | None = None
    """A line that stands between the documents of a text file."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The integer type of a raw token file."""

    @model_validator(mode="before")
    @classmethod
    def _from_any_spelling(cls, value: Any) -> Any:
        if isinstance(value, str | Path | list | tuple):
            return {"path": value}
        return value

    @field_validator("path", mode="before")
    @classmethod
    def _as_strings(cls, value: Any) -> Any:
        return as_strings(value)

    @field_validator("format", mode="before")
    @classmethod
    def _by_extension(cls, value: Any) -> Any:
        return format_named(value)

    @field_validator("weight", mode="wrap")
    @classmethod
    def _schedule_is_whole(cls, value: Any, parse: Callable[[Any], Any]) -> Any:
        if not isinstance(value, Mapping):
            return parse(value)
        weight = parse({_step(key): each for key, each in value.items()})
        if 0 not in weight:
            raise ValueError("a schedule begins at step 0, as in {0: 0, 800: 0.5}")
        if len(weight) < len(value):
            raise ValueError("the schedule has one step twice; keep one")
        return weight

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        given = self.reading_options()
        if self.holdout and self.holdout > 1 and not self.holdout.is_integer():
            raise ValueError(f"holdout is {self.holdout}; give a fraction below 1 or a whole count")
        for option, rivals in _RIVALS.items():
            for rival in rivals:
                if option in given and rival in given:
                    raise ValueError(f"{option} and {rival} do not go together; remove one")
        if self.format and (problem := self.misplaced_option(self.format)):
            raise ValueError(problem)
        return self

    def weight_steps(self) -> list[int]:
        """Returns the steps after which the weight is set."""
        return list(_as_schedule(self.weight))

    def weight_after(self, step: int) -> float | None:
        """Returns the weight for the update that follows `step`."""
        if not isinstance(self.weight, dict):
            return self.weight
        return self.weight[max(start for start in self.weight if start <= step)]

    def reading_options(self) -> dict[str, object]:
        """Returns the options that the user set and that affect how the files are read."""
        options = {name: getattr(self, name) for name in _FORMATS_OF_OPTION}
        return {name: value for name, value in options.items() if value is not None}

    def misplaced_option(self, file_format: str) -> str | None:
        """Returns an error message if an option that was set does not apply to this format."""
        for option in self.reading_options():
            if file_format not in (formats := _FORMATS_OF_OPTION[option]):
                return (
                    f"{option} does not apply to format {file_format}, "
                    f"only to {', '.join(formats)}; remove it"
                )
        return None


class DataConfig(Section):
    seq_len: Annotated[PositiveInt, Field(le=MAX_SEQ_LEN)]
    """Input and target pairs in one sample. This is the length of a row, in tokens."""
    train: dict[Name, Source] | None = None
    """The training data: one source, or a mapping from names to sources for a blend."""
    tokenizer: NonEmpty | None = None
    """A hub id, a folder, a tokenizer.json or `bytes`; the model's by default."""
    image_processor: dict[str, JsonValue] | None = None
    """Values that override those in the model's `preprocessor_config.json`."""
    mask_documents: bool = True
    """Keep attention inside each document of a training row."""
    cache_dir: Path | None = None
    """Where tokens are cached; $HELDOUT_CACHE by default, else ~/.cache/heldout."""

    @field_validator("image_processor")
    @classmethod
    def _refuse_quoted_values(cls, settings: Any) -> Any:
        """A processor would take the text "false" for true."""
        if quoted := re.search(r': ("(true|false|null|[\d.]+)")', json.dumps(settings), re.I):
            raise ValueError(f"write {quoted[1]} without its quotes")
        return settings

    @field_validator("train", mode="before")
    @classmethod
    def _name_a_lone_source(cls, value: Any) -> Any:
        if value is None:
            return None
        if not isinstance(value, Mapping) or "path" in value:
            return {"train": Source.model_validate(value)}
        for key, entry in value.items():
            if key in Source.model_fields and not isinstance(entry, Mapping | Source):
                raise ValueError(f"{key} is an option of a source, but this one has no path")
        return value

    @field_validator("train")
    @classmethod
    def _check_blend(cls, sources: dict[str, Source] | None) -> dict[str, Source] | None:
        if sources is None:
            return None
        if not sources:
            raise ValueError("name at least one source")
        if any(source.split_by for source in sources.values()):
            raise ValueError("split_by applies to validation sets only; remove it")
        unweighted = [name for name, source in sources.items() if source.weight is None]
        if 0 < len(unweighted) < len(sources):
            raise ValueError(
                f"no weight for {', '.join(unweighted)}; give every source one, "
                "or none to blend them by size"
            )
        changes = sorted(
            (step, name, weight != 0)
            for name, source in sources.items()
            for step, weight in _as_schedule(source.weight).items()
        )
        active: set[str] = set()
        for step, at_once in groupby(changes, itemgetter(0)):
            for _, name, is_active in at_once:
                (active.add if is_active else active.discard)(name)
            if not active:
                raise ValueError(f"every weight is 0 after step {step}; give one source a weight")
        return sources
