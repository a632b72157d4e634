"""Fills one of this folder's templates and writes the page."""

import math
import re
from pathlib import Path

import jinja2

from ...checkpointing.atomic import replacing

_LONGEST_TEXT = 2000
# A browser drops or rewrites these characters, and the last ones reverse the text that follows.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write_page(path: Path, template: str, values: dict[str, object], writer: str = "") -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "visible": _visible, "abridged": _abridged}
    environment.tests["finite"] = lambda value: value is not None and math.isfinite(value)
    page = environment.get_template(template).render(values)
    with replacing(path, writer) as file:
        file.write(page.encode(errors="replace"))


def _number(value: float | None, spec: str = ".4f") -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return "–"
    if math.isnan(value):
        return "NaN"
    if spec.endswith("f") and (abs(value) >= 1e6 or 0 < abs(value) < 5e-5):
        spec = spec.partition(".")[0] + ".1e"
    return format(value, spec).replace("-", "−")


def _visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: repr(found[0])[1:-1], text)


def _abridged(text: str) -> str:
    """Cuts out the middle of a long text, as a question or an answer often ends with its point."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"
