"""Rewrites pydantic's errors about a recipe as one line for each bad key, saying what to do."""

import typing
from collections.abc import Iterator, Sequence
from types import NoneType, UnionType
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..errors import did_you_mean

MAX_PROBLEMS_SHOWN = 10
_LONGEST_KEY, _LONGEST_MESSAGE = 200, 800  # characters

# Other trainers' option names, and the recipe key to suggest for each.
SYNONYMS = {
    "adam_epsilon": "optimizer.eps",
    "batch_size": "training.global_batch_size",
    "bf16": "training.precision",
    "block_size": "data.seq_len",
    "data_path": "data.train",
    "eval_on_start": "validation.eval_at_step_zero",
    "eval_steps": "validation.eval_interval",
    "gradient_checkpointing": "training.activation_checkpointing",
    "learning_rate": "optimizer.lr",
    "logging_steps": "training.log_interval",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "lora_r": "model.lora.rank",
    "lr_scheduler_type": "optimizer.schedule",
    "max_grad_norm": "optimizer.grad_clip",
    "max_length": "data.seq_len",
    "max_steps": "training.train_iters",
    "model_name_or_path": "model.from_pretrained",
    "num_epochs": "training.epochs",
    "num_train_epochs": "training.epochs",
    "optim": "optimizer.name",
    "output_dir": "run_dir",
    "per_device_eval_batch_size": "validation.eval_micro_batch_size",
    "per_device_train_batch_size": "training.micro_batch_size",
    "pipeline_model_parallel_size": "parallelism.pp",
    "r": "model.lora.rank",
    "save_steps": "checkpoint.save_interval",
    "save_total_limit": "checkpoint.keep_last",
    "seq_length": "data.seq_len",
    "target_modules": "model.lora.targets",
    "tensor_model_parallel_size": "parallelism.tp",
    "torch_compile": "training.compile",
    "warmup_steps": "optimizer.warmup_iters",
}
_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping of names to values",
    "float_parsing": "a number",
    "float_type": "a number",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "path_type": "a path, in quotes if it looks like a number",
    "string_type": "text",
    "tuple_type": "a list such as [a, b]",
}


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    problems: dict[str, list[str]] = {}
    given: dict[str, str] = {}
    mappings: set[str] = set()
    details = error.errors()
    # A number that is over its limit is not also wrong for being no mapping.
    too_large = {d["loc"][:-1] for d in details if d["type"] == "less_than_equal"}
    for detail in details:
        if detail["type"] == "dict_type" and detail["loc"][:-1] in too_large:
            continue
        path, owner, annotation = _locate(detail["loc"], root)
        key, kind = ".".join(map(shorten, path)), detail["type"]
        if isinstance(detail["input"], dict) and kind in _EXPECTED:
            mappings.add(key)
        if kind == "extra_forbidden":
            message = "unknown key" + _suggestion(path[-1], owner, root)
        elif kind == "missing":
            field = owner.model_fields.get(path[-1])
            message = f"is required. {field.description}" if field else "is required"
        elif kind == "model_type":
            section = next(filter(_is_section, _alternatives(annotation)))
            first = "path" if "path" in section.model_fields else next(iter(section.model_fields))
            message = f"expected a mapping, such as {{{first}: ...}}"
        else:
            message = _reworded(detail)
            # A value under `logging` is never quoted, as it may hold a credential.
            if kind != "value_error" and "logging" not in path:
                given[key] = f" (got {detail['input']!r:.60})"
        problems.setdefault(key, []).append(shorten(message, _LONGEST_MESSAGE))
    # A mapping with a mistake inside it is not also wrong for being no number or flag.
    parents = {key.rpartition(".")[0] for key in problems} & mappings
    problems = {key: texts for key, texts in problems.items() if key not in parents}
    lines = [
        f"{key}: {' or '.join(dict.fromkeys(texts))}{given.get(key, '')}".replace(
            " or expected ", " or "
        ).removeprefix(": ")  # a rule about the whole recipe has no key
        for key, texts in problems.items()
    ]
    if (more := len(lines) - MAX_PROBLEMS_SHOWN) > 0:
        lines[MAX_PROBLEMS_SHOWN:] = [f"and {more:,} more"]
    return "\n".join(lines)


def shorten(text: str, size: int = _LONGEST_KEY) -> str:
    """Leaves out the middle, since advice comes at the end of a message."""
    return text if len(text) <= size else f"{text[: size // 2]}...{text[-size // 2 :]}"


def _reworded(detail: ErrorDetails) -> str:
    if expected := _EXPECTED.get(detail["type"]):
        return f"expected {expected}"
    if detail["type"] == "less_than_equal" and (limit := detail["ctx"]["le"]) > 1:
        return "is over the limit of " + (f"{int(limit):,}" if limit < 1e20 else f"{limit:g}")
    message = detail["msg"].removeprefix("Value error, ").replace(" after validation", "")
    return message.replace("Input should be", "expected")


def _locate(
    location: Sequence[int | str], root: type[BaseModel]
) -> tuple[list[str], type[BaseModel], Any]:
    """Follows the location of a pydantic error through the recipe's schema.

    Returns the keys along the way, without the labels that pydantic adds for the members of a
    union, then the section that holds the last key, and that key's type.
    """
    path: list[str] = []
    owner = root
    annotation: Any = root
    for part in map(str, location):
        options = list(_alternatives(annotation))
        if _has_rivals(annotation):  # so `part` is a label, which starts with the member's type
            nested = (o for o in options if _is_section(o) or typing.get_origin(o) is dict)
            annotation = next((o for o in nested if o.__name__ == part.partition("[")[0]), None)
            continue
        if section := next(filter(_is_section, options), None):
            owner, field = section, section.model_fields.get(part)
            annotation = field.annotation if field else None
        elif container := next((o for o in options if typing.get_origin(o) in (dict, tuple)), None):
            annotation = typing.get_args(container)[typing.get_origin(container) is dict]
        else:
            break
        path.append(part)
    return [part for part in path if part != "[key]"], owner, annotation


def _has_rivals(annotation: Any) -> bool:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    return is_union and len(set(typing.get_args(annotation)) - {NoneType}) > 1


def _alternatives(annotation: Any) -> Iterator[Any]:
    yield annotation
    if typing.get_origin(annotation) not in (dict, tuple):
        for argument in typing.get_args(annotation):
            yield from _alternatives(argument)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _suggestion(key: str, owner: type[BaseModel], root: type[BaseModel]) -> str:
    homes = {name: name for name in root.model_fields} | {
        name: f"{section}.{name}"
        for section, field in root.model_fields.items()
        for name in getattr(field.annotation, "model_fields", ())
    }
    if home := (SYNONYMS | homes).get(key):
        return f"; did you mean {home}{'' if '.' in home else ', at the top level'}?"
    if ":" in key or "=" in key:
        return "; write `key: value`, with a space after the colon"
    return did_you_mean(key, owner.model_fields) or f"; use one of {', '.join(owner.model_fields)}"
