"""`heldout demo`: write a recipe and its data, without downloading anything.

The data is three kinds of real text: Python's standard library, Python's help topics and torch's
C++ headers.
"""

import json
import random
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

from ...checkpointing.atomic import replacing
from ..recipe.yaml_text import as_yaml, read_recipe
from ..tracking.set_aside import SetAside

HELD_OUT = 60  # documents of each kind
LENGTHS = range(200, 1200)  # characters in a document


def write_demo(folder: Path) -> Path:
    """Writes the demo's data and recipe into `folder`, and returns the recipe's path.

    An existing recipe is left alone, so that the user can edit it and run the demo again.
    """
    path = folder / "demo.yaml"
    if path.exists():
        return path
    torch = find_spec("torch")
    assert torch is not None and torch.origin is not None
    kinds = {
        "python": _passages(_texts(Path(sysconfig.get_path("stdlib")).glob("*.py"))),
        "prose": _passages(topics.values()),
        "c++": _passages(_texts((Path(torch.origin).parent / "include/c10/core").glob("*.h"))),
    }
    recipe = {"run_dir": str(folder), **read_recipe(Path(__file__).with_suffix(".yaml"))}
    recipe["data"]["train"] = {
        name: {"path": _write(folder, f"{name}-train", kinds[name][HELD_OUT:]), "weight": weight}
        for name, weight in (("python", 0.9), ("prose", 0.1))
    }
    recipe["validation"]["sets"] = {
        name: _write(folder, name, passages[:HELD_OUT]) for name, passages in kinds.items()
    }
    with replacing(path) as file:
        file.write(as_yaml(recipe).encode())
    return path


def _texts(paths: Iterable[Path]) -> list[str]:
    return [path.read_text("utf-8", errors="replace") for path in sorted(paths)]


def _passages(texts: Iterable[str]) -> list[str]:
    """Returns shuffled paragraphs without duplicates, so none is both trained on and held out."""
    passages = sorted({p for text in texts for p in text.split("\n\n") if len(p) in LENGTHS})
    random.Random(0).shuffle(passages)
    return passages


def _write(folder: Path, name: str, passages: list[str]) -> str:
    path = folder / "text" / f"{name}.jsonl"
    contents = b"".join(json.dumps({"text": text}).encode() + b"\n" for text in passages)
    if path.is_file() and path.read_bytes() != contents:
        SetAside(folder, f"The demo writes {path}, so the file that was there is").move([path])
    with replacing(path) as file:
        file.write(contents)
    return str(path)
