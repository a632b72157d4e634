"""A task's Jinja templates: a sandbox with the harness's settings, and the fields that they use."""

import re
from functools import cache, lru_cache

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.utils import regex_replace

from ...data.errors import DataError
from .config import Options

TEMPLATE_KEYS = ("doc_to_text", "doc_to_choice", "doc_to_target", "description", "gen_prefix")
_ONE_FIELD = re.compile(r"\{\{\s*([\w.]+)\s*\}\}")
_NAME = re.compile(r"(?!\d+$)[\w.\- ]+")


class NullValueError(Exception):
    """A template was about to write `None` into a prompt."""


@cache
def sandbox(*, refuses_null: bool = False) -> jinja2.Environment:
    environment = SandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        finalize=_not_null if refuses_null else None,
    )
    environment.filters["regex_replace"] = regex_replace
    # The harness compiles a template anew for each document, which takes far longer than using it.
    environment.from_string = lru_cache(1024)(environment.from_string)  # type: ignore[assignment,method-assign]
    return environment


def _not_null(value: object) -> object:
    if value is None:
        raise NullValueError
    return value


def is_field_name(template: object) -> bool:
    """Whether a value of `doc_to_text` or the like can only be meant as the name of a field."""
    return isinstance(template, str) and bool(_NAME.fullmatch(template))


def only_field(template: object) -> str | None:
    """Returns the field that a template gives unchanged, as `label` and `{{label}}` do."""
    if isinstance(template, str) and (found := _ONE_FIELD.fullmatch(template)):
        return found[1]
    return str(template) if is_field_name(template) else None


def fields_in(template: object) -> list[str]:
    if not isinstance(template, str):
        return []
    if is_field_name(template):
        return [template]
    return sorted(jinja2.meta.find_undeclared_variables(sandbox().parse(template)))


def check_syntax(config: Options) -> None:
    examples = config.get("fewshot_config") or {}
    for prefix, keys in (("", config), ("fewshot_config.", examples)):
        for key in TEMPLATE_KEYS:
            try:
                if isinstance(template := keys.get(key), str):
                    sandbox().from_string(template)
            except jinja2.TemplateSyntaxError as error:
                raise DataError(
                    f"{prefix}{key} is not a valid Jinja template ({error.message}); "
                    f"correct {template!r:.80}"
                ) from None
