"""Fills one of this folder's templates and writes the page."""

import logging
import math
import os
import re
from functools import cache
from pathlib import Path

import jinja2

from ...checkpointing.atomic import naming, replacing
from ...checkpointing.rescue import unused

_LONGEST_TEXT = 2000
# A browser drops or rewrites these characters, and the last ones reverse the text that follows.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_TITLE_END = " · heldout</title>".encode()  # every version has ended its pages' titles so

log = logging.getLogger(__name__)


def is_someone_elses(path: Path) -> bool:
    """Returns whether `path` is taken by something other than an empty file or one of our pages."""
    if not path.is_file():
        return os.path.lexists(path)
    with naming(path), path.open("rb") as file:
        head = file.read(2**16)
    return bool(head) and _TITLE_END not in head


@cache
def templates() -> jinja2.Environment:
    """This folder's templates. Compiling one takes longer than filling it, so it is done once."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "visible": _visible, "abridged": _abridged}
    environment.tests["finite"] = lambda value: value is not None and math.isfinite(value)
    return environment


def write_page(path: Path, template: str, values: dict[str, object], writer: str = "") -> None:
    page = templates().get_template(template).render(values)
    with replacing(path, writer) as file:
        file.write(page.encode(errors="replace"))
        if path.is_symlink() or is_someone_elses(path):
            kept = path.rename(unused(path.with_name(f"{path.name}.rescued")))
            log.warning("%s was not written by heldout, so it is kept as %s.", path, kept.name)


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
