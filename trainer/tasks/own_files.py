"""Reads a user's files of questions with our own readers, and makes them a task's dataset.

The records stay Python values. `datasets` would infer a type for each column, and so turn "007"
into 7 and a date into a timestamp, or refuse a column of both numbers and text.
"""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets

from ...data.config import Source
from ...data.errors import DataError
from ...data.reading.files import DataFile, find_files
from ...data.reading.readers import read_records
from ...data.reading.records import describe, from_json_cell, quoted
from .config import Options
from .templates import fields_in

_SPLIT = "test"
_ROW = "__row__"  # a column that carries each record's place through a task's `process_docs`
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # those that are written back the same


class QuestionRecord(dict[str, Any]):
    """A document of the harness that knows where it came from."""

    def __init__(self, values: Options, file: str | None, line: int | None) -> None:
        super().__init__(values)
        self.file, self.line = file, line


class QuestionRecords(list[QuestionRecord]):
    """As much of a `datasets.Dataset` as the harness needs."""

    @property
    def features(self) -> dict[str, None]:
        return dict.fromkeys(self[0])


def read_questions(source: Source, config: Options, label: str) -> QuestionRecords:
    keys = ("doc_to_text", "doc_to_choice", "doc_to_target")
    used = {key: fields_in(config.get(key)) for key in keys}
    if config.get("process_docs"):
        used = {}  # The templates name the fields that it makes, not those of the file.
    records = QuestionRecords()
    for file in find_files(source, label):
        try:
            records += _read(file, source, used)
        except DataError as error:  # The readers' advice names a key of a validation set.
            raise DataError(str(error).replace("with text_field", "with doc_to_text")) from None
    if not records:
        raise DataError(f"{', '.join(source.path)} holds no questions")
    _fill_with_null(records)
    if len(names := fields_in(config.get("doc_to_choice"))) == 1:
        _decode_lists(records, names[0])
    return records


def with_questions(config: Options, records: QuestionRecords) -> Options:
    """Returns the config in which the records are both the questions and the examples."""
    examples = dict(config.get("fewshot_config") or {})
    examples.pop("split", None)
    if process_examples := examples.get("process_docs"):
        processed = _processed(records, process_examples)
        examples["process_docs"] = lambda _: processed
    if process := config.get("process_docs"):
        records = _processed(records, process)
    return config | {
        **dict.fromkeys(("dataset_kwargs", "process_docs", "training_split", "validation_split")),
        "custom_dataset": lambda **_: {_SPLIT: records},
        "test_split": _SPLIT,
        "fewshot_split": None if examples.get("samples") else _SPLIT,
        "fewshot_config": examples,
    }


def _read(file: DataFile, source: Source, used: Mapping[str, list[str]]) -> list[QuestionRecord]:
    """`used` has the fields that each template uses."""
    if file.format in ("megatron", "tokens"):
        raise DataError(f"{file.path} holds tokens, but questions must be text")
    is_table = file.format in ("csv", "tsv")
    wanted = [name for names in used.values() for name in names]
    records = []
    for line, values in read_records(file, source, wanted, whole=True):
        if file.format == "text":
            values = {"text": values}
        if not isinstance(values, dict):
            raise DataError(
                f"{file.path}:{line}: expected an object with a question's fields, "
                f"got {describe(values)}"
            )
        if not is_table or any(cell.strip() for cell in values.values()):
            records.append(QuestionRecord(_respelled(values, wanted), str(file.path), line))
    if is_table and records:
        _refuse_empty_cells(records, used)
        _read_whole_numbers(records)
    return records


def _respelled(values: Options, wanted: Iterable[str]) -> Options:
    """Finds a field whatever its case and the spaces around it, as a validation set does.

    A template cannot spell a space or a hyphen, so `Option_A` also finds `Option A`.
    """
    for name in wanted:
        if name not in values:
            alike = [key for key in values if _spelling(key) == _spelling(name)]
            if len(alike) == 1:
                values[name] = values[alike[0]]
    return values


def _spelling(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _refuse_empty_cells(rows: Sequence[QuestionRecord], used: Mapping[str, list[str]]) -> None:
    """A table has no null, so a row of totals or a lost answer would pass for empty text."""
    for row in rows:
        for key, names in used.items():
            if names and all(name in row and not row[name].strip() for name in names):
                raise DataError(
                    f"{row.file}:{row.line}: {key} uses the column {quoted(names[0])}, which is "
                    "empty here; fill it in, or remove the row"
                )


def _read_whole_numbers(rows: Sequence[QuestionRecord]) -> None:
    """A table's cells are all text, but a template may compute with a column of labels."""
    for name in rows[0]:
        if all(_WHOLE_NUMBER.fullmatch(row[name]) for row in rows):
            for row in rows:
                row[name] = int(row[name])


def _fill_with_null(records: Sequence[Options]) -> None:
    """Gives every record every field, as `datasets` does, so that `{% if hint %}` works."""
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.setdefault(name, None) for record in records]
        _fill_with_null([value for value in values if isinstance(value, dict)])


def _decode_lists(records: Sequence[QuestionRecord], name: str) -> None:
    """Decodes choices that were saved in one cell, as JSON or as pandas writes a list."""
    for record in records:
        if isinstance(cell := record.get(name), str) and cell.lstrip().startswith(("[", "{")):
            record[name] = from_json_cell(cell)
            # NumPy writes ['a' 'b'], which Python would read as the one text 'ab'.
            if record[name] is cell and not re.search(r"""['"]\s+['"]""", cell):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                    record[name] = ast.literal_eval(cell.strip())


def _processed(records: QuestionRecords, process: Callable[[Any], Any]) -> QuestionRecords:
    """Runs a task's `process_docs`, which takes a real dataset."""
    try:
        table = datasets.Dataset.from_list([row | {_ROW: n} for n, row in enumerate(records)])
        rows = [dict(row) for row in process(table)]
    except Exception as error:  # The task's code may fail in any way.
        raise DataError(
            f"the task's process_docs cannot use {records[0].file} ({type(error).__name__}: "
            f"{error}); give the file the fields and types of the task's own dataset"
        ) from None
    processed = QuestionRecords()
    for row in rows:
        origin = records[row.pop(_ROW)] if _ROW in row else QuestionRecord({}, None, None)
        processed.append(QuestionRecord(row, origin.file, origin.line))
    return processed
