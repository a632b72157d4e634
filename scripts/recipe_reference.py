"""Writes docs/recipe.md and docs/recipe.schema.json from the recipe's pydantic models."""

import json
from pathlib import Path
from typing import Any

from heldout.data.schema import MAX_COUNT
from heldout.trainer.engine.config import MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS
from heldout.trainer.model.limits import MAX_EXPERTS, MAX_LAYERS, MAX_PARAMETERS, MAX_WIDTH
from heldout.trainer.recipe.recipe import Recipe
from heldout.trainer.recipe.yaml_text import (
    MAX_BYTES,
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_VALUES,
)
from heldout.trainer.validation.config import MAX_SETS

Schema = dict[str, Any]


def _number(bound: float) -> str:
    if bound >= 1e20:
        return f"{bound:g}"
    return "2⁶³ − 1" if bound >= MAX_COUNT else f"{int(bound):,}"


DOCS = Path(__file__).parents[1] / "docs"
NULL = {"type": "null"}
NAME = {"type": ["string", "number"]}
INTRODUCTION = f"""\
# Recipe reference

<!-- Written by scripts/recipe_reference.py. Edit the config classes, then run it. -->

A recipe is a YAML file. An unknown key is an error, and relative paths start at the working \
directory. For completion in an editor, point it at [recipe.schema.json](recipe.schema.json).

## Overrides

Each `key=value` after the recipe replaces one value, and is read as YAML.

| Override | Effect |
|---|---|
| `optimizer.lr=1e-4` | Sets one key |
| `validation.sets.news=news.jsonl` | Adds a set |
| `validation.sets.news.eval_iters=2` | Gives it an option |
| `validation.sets.news=null` | Removes it |
| `validation.tasks.piqa.limit=200` | Adds a task, or changes it; `null` removes it |
| `data.train.books=null` | Removes a source from a blend |
| `optimizer.betas.1=0.99` | Sets one entry of a list |

## Limits

A number that no machine could run is refused, with its key and its limit. The tables below give \
each key's own limit. Intervals and the like have none, so `eval_interval: 1e9` means never.

| What | Limit |
|---|---|
| A recipe's file | {MAX_BYTES:,} bytes |
| A recipe or an override, with its aliases expanded | {MAX_VALUES:,} values, \
{MAX_CHARACTERS:,} characters and {MAX_DEPTH} levels of nesting |
| A whole number | {MAX_DIGITS:,} digits; below 1.8e308 for `warmup_iters` and \
`eval_global_batch_size` |
| Validation sets | {MAX_SETS:,} |
| One update, whichever keys set its size | {MAX_BATCH_SAMPLES:,} samples and \
{MAX_BATCH_TOKENS:,} tokens |
| A run's steps, whichever key sets its length | {_number(MAX_COUNT)} |
| A model's sizes, also in `model.config` and in its `config.json` | {MAX_LAYERS:,} layers, \
{MAX_EXPERTS:,} experts, and {MAX_WIDTH:,} for a width, the vocabulary or the heads |
| A model's parameters | {MAX_PARAMETERS:,} |
"""
# The tables of the mappings that are not sections: title, and what the reader needs first.
PARTS = {
    "Source": ("source", "A path, a list of paths, or a mapping with these keys."),
    "SetOptions": ("set options", "A validation set is a [source](#source) that may add these."),
    "ValidationTask": (
        "task",
        "The name of one of the harness's tasks, the path of a task's YAML, or a mapping with "
        "these keys. See [Benchmarks](tasks.md).",
    ),
    "ValidationSamples": ("validation.samples", "A list of prompts, or a mapping with these keys."),
    "Group": ("group", "A list of sets, or a mapping with these keys."),
    "LoraConfig": ("model.lora", "`true` takes every default."),
    "EarlyStopping": ("validation.early_stopping", ""),
    "SpikeConfig": ("training.skip_spikes", "`true` takes every default."),
    "ProfileConfig": ("training.profile", ""),
    "WandbConfig": ("logging.wandb", ""),
    "MlflowConfig": ("logging.mlflow", ""),
    "CometConfig": ("logging.comet", ""),
}
BOUNDS = {"lt": "exclusiveMaximum", "le": "maximum"}
WORDS = {"boolean": "true, false", "string": "text", "integer": "integer", "number": "number"}


def schema() -> Schema:
    """pydantic's schema, widened by the short spellings that the validators expand."""
    root = Recipe.model_json_schema()
    models = root["$defs"]
    text = {"type": "string", "minLength": 1}
    paths = [text, {"type": "array", "items": text, "minItems": 1}]
    for name in ("Source", "ValidationSet"):
        fields = models[name]["properties"]
        _widen(fields["path"], text)
        _widen(fields["format"], {"enum": ["jsonl", "txt"]})
        _widen(models[name], *paths)
    _widen(models["DataConfig"]["properties"]["train"], _reference("Source"))

    model = models["ModelConfig"]["properties"]
    for field in (
        model["add_tokens"],
        model["freeze"],
        models["LoraConfig"]["properties"]["targets"],
    ):
        _widen(field, text)
    _widen(model["lora"], {"type": "boolean"})
    _widen(model["revision"], NAME)
    _widen(models["TrainingConfig"]["properties"]["train_tokens"], text)

    validation, one_set = models["ValidationConfig"]["properties"], _reference("ValidationSet")
    _widen(validation["sets"], one_set, {"type": "array", "items": one_set}, NULL)
    task, samples = models["ValidationTask"], models["ValidationSamples"]
    _widen(task["properties"]["path"], text)
    _widen(task["properties"]["format"], {"enum": ["jsonl", "txt"]})
    _widen(task["properties"]["metric_list"], {"type": "array", "minItems": 1})
    _widen(task, text, NULL)
    _widen(
        validation["tasks"], text, {"type": "array", "items": _reference("ValidationTask")}, NULL
    )
    for key in ("prompts", "until"):
        _widen(samples["properties"][key], text)
    _widen(samples, text, {"type": "array", "minItems": 1})
    _widen(validation["validation_set_names"], {"type": "array", "items": NAME})
    models["Group"]["properties"]["sets"]["items"] = NAME
    _widen(models["Group"], {"type": "array", "items": NAME, "minItems": 1})
    for name in ("SetOptions", "ValidationSet", "ValidationTask"):
        _widen(models[name].get("anyOf", [models[name]])[0]["properties"]["protected_by"], NAME)
    _widen(models["EarlyStopping"]["properties"]["set"], NAME)
    _widen(models["CheckpointConfig"]["properties"]["keep_best"], NAME)
    for name, field in root["properties"].items():
        if "$ref" in field:
            field.pop("default", None)
        if name not in ("data", "run_dir"):
            _widen(field, NULL)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_standard(root)}


def _reference(model: str) -> Schema:
    return {"$ref": f"#/$defs/{model}"}


def _widen(field: Schema, *spellings: Schema) -> None:
    notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
    options = [*field.get("anyOf", [dict(field)]), *spellings]
    field.clear()
    field.update(notes, anyOf=options)


def _standard(value: Any) -> Any:
    """pydantic leaves a bound that follows a validator under its own name."""
    if isinstance(value, dict):
        return {BOUNDS.get(k, k): _standard(v) for k, v in value.items()}
    return list(map(_standard, value)) if isinstance(value, list) else value


def reference() -> str:
    root = _standard(Recipe.model_json_schema())
    models = root["$defs"]
    sections = {name: _model(f) for name, f in root["properties"].items() if "$ref" in f}
    top = {name: field for name, field in root["properties"].items() if name not in sections}
    tables = [_table("Top level", "", {"properties": top})]
    tables += [_table(name, "", models[model]) for name, model in sections.items()]
    tables += [_table(*PARTS[model], models[model]) for model in PARTS]
    return "\n".join([INTRODUCTION, *tables])


def _model(field: Schema) -> str:
    return str(field["$ref"].rpartition("/")[2])


def _table(title: str, note: str, model: Schema) -> str:
    lines = [f"## {title}", "", *([note, ""] if note else [])]
    lines += ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
    for key, field in model["properties"].items():
        default = "" if field.get("default") in (None, {}) else f"`{json.dumps(field['default'])}`"
        default = "required" if key in model.get("required", ()) else default.replace('"', "")
        values = _values(field).replace("name →", "step →" if key == "weight" else "name →")
        lines.append(f"| `{key}` | {values} | {default} | {field['description']} |")
    return "\n".join(lines) + "\n"


def _values(field: Schema) -> str:
    if "anyOf" in field:
        return ", ".join(_values(option) for option in field["anyOf"] if option != NULL)
    if field == _reference("JsonValue"):
        return "any value"
    if "$ref" in field:
        title = PARTS[_model(field).replace("ValidationSet", "SetOptions")][0]
        label = "set" if _model(field) == "ValidationSet" else title
        return f"[{label}](#{title.replace('.', '').replace(' ', '-')})"
    if "enum" in field or "const" in field:
        spelt = (json.dumps(value).strip('"') for value in field.get("enum") or [field["const"]])
        return ", ".join(f"`{value}`" for value in spelt)
    if field["type"] == "object":
        entries = field.get("additionalProperties")
        return f"name → {_values(entries)}" if isinstance(entries, dict) else "mapping"
    if field["type"] == "array":
        return "list"
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "exclusiveMaximum": "<", "maximum": "≤"}
    bounds = (f"{sign} {_number(field[key])}" for key, sign in signs.items() if key in field)
    return f"{WORDS[field['type']]} {' and '.join(bounds)}".strip()


def files() -> dict[Path, str]:
    return {
        DOCS / "recipe.md": reference(),
        DOCS / "recipe.schema.json": json.dumps(schema(), indent=2, ensure_ascii=False) + "\n",
    }


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content, encoding="utf-8")
