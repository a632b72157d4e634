"""Describes the model that a piece of work began from, and finds its weights again later."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.folders import committed, step_folder
from ..errors import RunError
from ..model.base import absolute
from ..model.pretrained import weight_files
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..tracking.lineage import Lineage, Origin
from ..tracking.record import metrics_path
from ..validation.documents import DocumentStore, RunDocuments, ScoredSet

_PLACES_SAMPLED, _BYTES_SAMPLED = 256, 1024


def origin_of_new_run(recipe: Recipe, run: Mapping[str, Any], weights: Checkpoint | None) -> Origin:
    """Describes a run's step 0. `run` has the `identity` and `revisions` of its run.json."""
    identity, tokenizer = run["identity"], recipe.data.tokenizer
    model = recipe.model.model_dump(mode="json", exclude_none=True)
    if pretrained := absolute(recipe.model.from_pretrained):
        model["from_pretrained"] = pretrained
    if tokenizer and (file := Path(tokenizer).expanduser()).exists():
        tokenizer = str(file.absolute())
    is_own_module = "tensors" in identity["model"]
    return Origin(
        model=None if is_own_module else model,
        tokenizer=tokenizer,
        seed=recipe.seed,
        revisions=run.get("revisions", {}),
        checkpoint=weights and weights.path.absolute(),
        digest=weights.tensor_digest if weights else _local_digest(pretrained),
        scoring=scoring_of(identity),
    )


def scoring_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a run's identity that two models must share for their scores to pair."""
    return {key: identity[key] for key in ("data.tokenizer", "data.seq_len")}


def lineage_of(run_dir: Path) -> Lineage:
    """Reads a run's lineage. For a run that has no record of it, works out what it can."""
    lineage, checkpoints = Lineage.read(run_dir), committed(run_dir / "checkpoints")
    if lineage.start or not checkpoints:
        return lineage
    try:
        recipe = Recipe.load(checkpoints[-1] / "recipe.yaml")
        run = json.loads((checkpoints[-1] / "run.json").read_bytes())
        lineage.start = origin_of_new_run(recipe, run, None)
    except (RunError, OSError, ValueError):  # a damaged checkpoint only leaves the start unknown
        return lineage
    lineage.start.is_guess = checkpoints[-1] != step_folder(run_dir / "checkpoints", 0)
    if began := recipe.checkpoint.finetune_from:
        # Nothing says which of a run folder's checkpoints was the newest then.
        is_one_step = began.name.startswith("step-")
        known = {"checkpoint": began.absolute()} if is_one_step else {"model": None}
        lineage.start = lineage.start.model_copy(update={"digest": None, **known})
    return lineage


def is_run(folder: Path) -> bool:
    return metrics_path(folder).is_file() or (folder / "checkpoints").is_dir()


def origin_named(name: str) -> Origin:
    """Returns what `baseline_from` leads to: a run's own baseline, a checkpoint or a model."""
    folder = Path(name).expanduser()
    if is_run(folder):
        return lineage_of(folder).origin.also_of(folder)
    if folder.is_dir() and not (folder / "config.json").exists():
        weights = open_checkpoint(folder)
        return Origin(model={}, checkpoint=weights.path.absolute(), digest=weights.tensor_digest)
    return Origin(model={"from_pretrained": absolute(name)}, digest=_local_digest(name))


def _lineages(origin: Origin) -> Iterator[tuple[Path, Lineage]]:
    return ((folder, lineage_of(folder)) for folder in origin.runs if is_run(folder))


def stored_scores(origin: Origin) -> list[ScoredSet]:
    """Returns the origin's scores that its runs still hold, those of the latest run last."""
    scores: list[ScoredSet] = []
    for folder, lineage in _lineages(origin):
        if origin.is_same_model(lineage.origin):
            scores += DocumentStore(folder).read("baseline", 0).values()
        if origin.is_same_model(lineage.step_zero):
            scores += DocumentStore(folder).read("validation", 0).values()
    return scores


def scorers_scores(origin: Origin) -> list[ScoredSet]:
    """Like `stored_scores`, for those that `heldout score` has added to the origin's runs."""
    return [
        scored
        for folder, lineage in _lineages(origin)
        for scored in RunDocuments(folder).scorers_scores_of(origin, lineage).values()
    ]


def open_origin(origin: Origin, world: World) -> tuple[Checkpoint | None, bool]:
    """Opens the origin's checkpoint, if it has one, and says whether that is its own step 0.

    Raises if the weights are gone, or are no longer the same. Every rank must call this.
    """
    path, is_step_zero = world.from_first(lambda: _checkpoint_of(origin))
    weights = open_checkpoint(path, world.host) if path else None
    if weights and not is_step_zero and origin.digest not in (None, weights.tensor_digest):
        raise RunError(f"{origin.checkpoint} has been replaced")
    return weights, is_step_zero


def _checkpoint_of(origin: Origin) -> tuple[Path | None, bool]:
    for folder, lineage in _lineages(origin):
        first = step_folder(folder / "checkpoints", 0)
        if first.is_dir() and origin.is_same_model(lineage.step_zero):
            return first, True
    if origin.checkpoint:
        return origin.checkpoint, False
    if origin.model is None:
        raise RunError("its checkpoint of step 0 was not kept, as checkpoint.keep_every would do")
    if origin.digest and origin.digest != _local_digest(name := origin.model["from_pretrained"]):
        raise RunError(f"{name} has been removed or replaced")
    return None, False


def _local_digest(model: str | None) -> str | None:
    """Hashes pieces of a local model's weights: enough to tell it from a model trained from it."""
    if not (model and Path(model).expanduser().is_dir()):
        return None
    digest = hashlib.sha256()
    for path in weight_files(model, any_form=True):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(_PLACES_SAMPLED):
                file.seek(size * place // _PLACES_SAMPLED)
                digest.update(file.read(_BYTES_SAMPLED))
    return digest.hexdigest()
