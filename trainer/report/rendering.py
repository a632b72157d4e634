"""Fills one of this folder's templates and writes the page."""

import math
from pathlib import Path

import jinja2

from ...checkpointing.atomic import replacing


def write_page(path: Path, template: str, values: dict[str, object], writer: str = "") -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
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
