"""A recipe's tasks and sample prompts. Keys that lm-evaluation-harness has keep its names."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...data.config import Delimiter, NonEmpty, Separator, Source, as_strings, format_named
from ...data.schema import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section

MAX_REPEATS = 1_000_000

OutputType = Literal["multiple_choice", "generate_until", "loglikelihood", "loglikelihood_rolling"]
Options = dict[str, Any]

_READING_KEYS = ("format", "delimiter", "quoted", "documents", "separator")
_DATASET_KEYS = ("dataset_path", "dataset_name", "dataset_kwargs")
_SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")
# The keys that go into the harness's own config of each task.
_HARNESS_KEYS = (
    *_DATASET_KEYS,
    *_SPLIT_KEYS,
    *("output_type", "doc_to_text", "doc_to_choice", "doc_to_target", "description", "gen_prefix"),
    *("target_delimiter", "fewshot_delimiter", "num_fewshot", "fewshot_config"),
    *("generation_kwargs", "repeats", "metric_list", "filter_list", "metadata"),
)


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _check_chat_keys(apply_chat_template: bool | None, chat_template: str | bool | None) -> None:
    if None not in (apply_chat_template, chat_template) and (
        apply_chat_template != bool(chat_template)
    ):
        raise ValueError("apply_chat_template and chat_template contradict each other; remove one")


class TaskSource(Section):
    """A benchmark: one of the harness's, a task's YAML, or a file of questions.

    A key that is left out keeps the value that the task itself gives it.
    """

    task: NonEmpty | None = None
    """The name of one of the harness's tasks, groups or tags, or the path of a task's YAML."""
    path: Annotated[tuple[NonEmpty, ...], Field(min_length=1)] | None = None
    """Files, globs or folders of questions. With `task`, they replace its dataset."""
    format: Literal["json", "csv", "tsv", "parquet", "arrow", "text"] | None = None
    """How to read the files; by default their extensions decide."""
    delimiter: Delimiter | None = None
    """The character between the cells of a table; by default its header decides."""
    quoted: bool | None = None
    """False for a table in which `"` is an ordinary character."""
    documents: Literal["file", "paragraph", "line"] | None = None
    """What one question is in a text file, where it is the field `text`; by default the file."""
    separator: Separator | None = None
    """A line that stands between the questions of a text file."""
    dataset_path: NonEmpty | None = None
    """A dataset for `datasets.load_dataset` to load, such as a hub id."""
    dataset_name: NonEmpty | None = None
    """The name of that dataset's configuration."""
    dataset_kwargs: Options | None = None
    """Further arguments of `datasets.load_dataset`, such as `data_files` or `revision`."""
    training_split: NonEmpty | None = None
    """The dataset's training split, which gives the examples if there is no `fewshot_split`."""
    validation_split: NonEmpty | None = None
    """The dataset's validation split, which is scored if there is no `test_split`."""
    test_split: NonEmpty | None = None
    """The split of the dataset that is scored."""
    fewshot_split: NonEmpty | None = None
    """The split of the dataset that few-shot examples are drawn from."""
    output_type: OutputType | None = None
    """What the model is asked; by default `multiple_choice` if there are choices, else to write."""
    doc_to_text: str | NonNegativeInt | None = None
    """The question: a field's name or a Jinja template."""
    doc_to_choice: NonEmpty | list[str] | dict[str, str] | None = None
    """The choices: a field's name, a template that gives a list, or the list itself."""
    doc_to_target: str | NonNegativeInt | list[str] | list[NonNegativeInt] | None = None
    """The right answer, or its index among the choices from 0: a field's name or a template."""
    description: str | None = None
    """Text that comes before the few-shot examples and the question."""
    gen_prefix: str | None = None
    """Text that each answer begins with, and that the model continues."""
    target_delimiter: str | None = None
    """What stands between a question and its answer; a space by default."""
    fewshot_delimiter: str | None = None
    """What stands between few-shot examples; a blank line by default."""
    num_fewshot: NonNegativeInt | None = None
    """How many solved examples come before each question; by default the task's own, or 0."""
    fewshot_config: Options | None = None
    """How the examples are chosen and written, as in `{sampler: first_n}`."""
    limit: PositiveFloat | None = None
    """Score only the first questions of each task: a fraction below 1, or else a count."""
    generation_kwargs: Options | None = None
    """`until`, `max_gen_toks` and sampling options. They are merged into the task's own."""
    repeats: Annotated[PositiveInt, Field(le=MAX_REPEATS)] | None = None
    """How many answers to generate for each question, for a filter such as `majority_vote`."""
    think_end_token: NonEmpty | None = None
    """Text that ends the model's reasoning, such as `</think>`. Only what follows is graded."""
    filter_list: Annotated[list[Options], Field(min_length=1)] | None = None
    """Named pipelines that extract the answer from generated text."""
    metric_list: Annotated[list[Options], Field(min_length=1)] | None = None
    """The metrics, as in `[{metric: acc}]`; by default the harness's for the `output_type`."""
    metric: NonEmpty | None = None
    """The metric that a rule on this task watches; by default its first."""
    metadata: Options | None = None
    """Values that the harness passes to a task's own code."""
    apply_chat_template: bool | None = None
    """Whether to ask through the chat template; by default only if `chat_template` is given."""
    chat_template: NonEmpty | Literal[False] | None = None
    """A Jinja template, as text or a file, that replaces the tokenizer's; false for none."""
    fewshot_as_multiturn: bool | None = None
    """Whether each example is a turn of its own in the chat template; by default yes."""
    system_instruction: NonEmpty | None = None
    """A system prompt, which comes before the `description`."""
    add_bos_token: bool | None = None
    """Whether BOS is put before a prompt that lacks it; by default as the tokenizer does."""
    trust_remote_code: bool | None = None
    """Whether this task may run code that is not the harness's own, or that the model wrote."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str | Path) else value

    @field_validator("task", mode="before")
    @classmethod
    def _as_string(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("path", mode="before")
    @classmethod
    def _as_strings(cls, value: Any) -> Any:
        return value and as_strings(value)

    @field_validator("format", mode="before")
    @classmethod
    def _by_extension(cls, value: Any) -> Any:
        return format_named(value)

    @field_validator("metric_list", mode="before")
    @classmethod
    def _from_metric_names(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [{"metric": entry} if isinstance(entry, str) else entry for entry in value]

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.task or self.path or self.dataset_path):
            raise ValueError("give task, the name of one of the harness's, or path, your own file")
        if any(map(is_yaml, self.path or ())) and (self.task or len(self.path or ()) > 1):
            raise ValueError("give the task's YAML as task, and only files of questions as path")
        has_files = bool(self.path) and not is_yaml((self.path or ("",))[0])
        if has_files and (given := self._given((*_DATASET_KEYS, *_SPLIT_KEYS))):
            raise ValueError(f"path and {next(iter(given))} do not go together; remove one")
        if not has_files and (given := self._given(_READING_KEYS)):
            raise ValueError(f"{next(iter(given))} is for files of questions; give them as path")
        if self.documents and self.separator:
            raise ValueError("documents and separator do not go together; remove one")
        if self.limit and self.limit > 1 and not self.limit.is_integer():
            raise ValueError(f"limit is {self.limit}; give a fraction below 1 or a whole count")
        _check_chat_keys(self.apply_chat_template, self.chat_template)
        if self.fewshot_as_multiturn and not self.uses_chat_template():
            raise ValueError("fewshot_as_multiturn needs apply_chat_template: true")
        return self

    def definition(self) -> str | None:
        """Returns the name or the YAML of the task, or None if these keys alone define it."""
        return self.path[0] if self.path and is_yaml(self.path[0]) else self.task

    def files(self) -> Source | None:
        """Returns the user's own files of questions, if there are any."""
        if not self.path or is_yaml(self.path[0]):
            return None
        return Source.model_validate({"path": self.path, **self._given(_READING_KEYS)})

    def harness_keys(self) -> Options:
        """Returns the keys that were given and that belong in the harness's config of a task."""
        return self._given(_HARNESS_KEYS)

    def uses_chat_template(self) -> bool:
        return bool(self.apply_chat_template or self.chat_template)

    def _given(self, keys: tuple[str, ...]) -> Options:
        return {key: value for key in keys if (value := getattr(self, key)) is not None}


class PromptMessage(Section):
    role: NonEmpty
    """Who speaks: `system`, `user` or `assistant`."""
    content: str
    """What is said."""


class SamplePrompts(Section):
    """Fixed prompts, whose answers are written down at each round."""

    prompts: Annotated[
        tuple[NonEmpty | Annotated[tuple[PromptMessage, ...], Field(min_length=1)], ...],
        Field(min_length=1),
    ]
    """Each is a text, or a conversation as a list of `{role, content}`."""
    max_new_tokens: PositiveInt = 64
    """The most tokens in an answer."""
    until: tuple[NonEmpty, ...] = ()
    """Texts that end an answer, as the model's stop tokens do."""
    apply_chat_template: bool | None = None
    """Whether a text is asked as a user's turn; by default yes if there is a chat template."""
    chat_template: NonEmpty | Literal[False] | None = None
    """A Jinja template, as text or a file, that replaces the tokenizer's; false for none."""
    add_bos_token: bool | None = None
    """Whether a prompt without the chat template starts with BOS; by default as the tokenizer."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the most likely token. Above 0, tokens are sampled, with the run's seed."""
    top_k: PositiveInt | None = None
    """Sample only from this many of the most likely tokens."""
    top_p: Annotated[PositiveFloat, Field(le=1)] = 1.0
    """Sample only from the most likely tokens that together have this probability."""
    min_p: Annotated[NonNegativeFloat, Field(le=1)] = 0.0
    """Sample only from tokens that are at least this fraction as likely as the most likely."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes the tokens that are already in the prompt or the answer less likely."""

    @field_validator("prompts", "until", mode="before")
    @classmethod
    def _from_one_text(cls, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
            raise ValueError(
                "an entry is a mapping; put quotes around a text that holds a colon, and write a "
                "conversation as a list of messages inside this list"
            )
        chats = (
            [entry for entry in value if isinstance(entry, list)] if isinstance(value, list) else []
        )
        if any(
            isinstance(m, dict) and isinstance(m.get("content"), list) for c in chats for m in c
        ):
            raise ValueError("a message's content must be text; a sample prompt takes no images")
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        _check_chat_keys(self.apply_chat_template, self.chat_template)
        narrowed = {"top_k": self.top_k, "top_p": self.top_p < 1, "min_p": self.min_p}
        for key, is_set in narrowed.items():
            if is_set and not self.temperature:
                raise ValueError(f"{key} is for sampling; set temperature above 0, or remove it")
        first_places: dict[object, int] = {}
        for number, prompt in enumerate(self.prompts):
            if first_places.setdefault(prompt, number) < number:
                raise ValueError(f"prompt {number + 1} repeats an earlier one; remove it")
        return self
