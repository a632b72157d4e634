"""Checks the fields of a record that was read from a log, so that no reader trips over one.

A field that is not listed here may hold anything, as a later release may add some.
"""

from collections.abc import Callable, Mapping
from typing import Any

Check = Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _is_share(value: Any) -> bool:
    return _is_number(value) and 0 <= value < 2**63


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _mapping_of(check: Check) -> Check:
    return lambda value: type(value) is dict and all(map(check, value.values()))


def _is_source(value: Any) -> bool:
    return type(value) is dict and _is_share(value.get("weight", 0))


def _is_load(value: Any) -> bool:
    return type(value) is list and bool(value) and all(map(_is_number, value))


_FIELDS: dict[Check, str] = {
    _is_count: "step skipped consumed_samples consumed_train_samples",
    _or_null(_is_count): "tokens samples documents whole_documents paired_documents "
    "total_documents total_samples cut_documents",
    _or_null(_is_number): "loss loss_low loss_high value value_low value_high stderr perplexity "
    "delta delta_stderr delta_low delta_high bits_per_byte max_regression forecast seconds "
    "grad_norm lr tokens_per_second mfu",
    _is_share: "weight previous_weight",
    _is_text: "kind set metric prompt text source reason",
    _or_null(_is_text): "fingerprint tokenizer note baseline_text average",
    _is_flag: "higher_is_better out_of_reach",
    ("raise", "hold", "lower").__contains__: "action",
    _mapping_of(_is_share): "weights",
    _mapping_of(_is_number): "time_share",
    _mapping_of(_is_source): "sources",
    _mapping_of(_is_load): "expert_load",
}
_CHECKS = {name: check for check, names in _FIELDS.items() for name in names.split()}
_WITH_A_SET = ("validation", "task", "group", "test", "sample", "steering")
_DETAILS = {
    "sample": ("prompt", "text"),
    "blend": ("weights",),
    "steering": ("source", "weight", "previous_weight", "action", "out_of_reach", "reason"),
}


def wrong_field(record: Mapping[str, Any], *, needs_details: bool) -> str | None:
    """Returns the name of a field that is missing or holds the wrong thing, if there is one.

    The details are those of a sample, a blend or a steering decision.
    """
    for name, value in record.items():
        if (check := _CHECKS.get(name)) and not check(value):
            return name
    for part in ("documents", "samples"):
        if record.get(f"total_{part}") and record.get(part) is None:
            return part
    kind = record.get("kind", "")
    required = ["kind", "step", *(_DETAILS.get(kind, ()) if needs_details else ())]
    required += ["set"] * (kind in _WITH_A_SET) + ["higher_is_better"] * ("metric" in record)
    return next((name for name in required if name not in record), None)
