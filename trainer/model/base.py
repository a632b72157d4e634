"""Finds the base of an adapter, and proves that it is the one that the adapter was trained on.

A LoRA checkpoint leaves out the frozen weights. It holds their place and a digest of their files,
so a base may move, but it may not change.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ...checkpointing.checkpoint import open_checkpoint
from ...checkpointing.folders import committed
from ...data.tokens.cache.folder import Cache
from ..errors import USER_ERRORS, RunError
from .pretrained import weight_files
from .saved import WeightSource


def absolute(model: str | None) -> str | None:
    """Returns a name for a model's folder or hub id that holds in any working directory."""
    folder = Path(model or "").expanduser()
    return str(folder.absolute()) if model and folder.is_dir() else model


def as_recorded(model: str, base: WeightSource | None) -> str:
    """Returns the base's whole path for a relative one that is not here, as it is no hub id."""
    recorded = Path(base.pretrained or "") if base else Path()
    is_it = recorded.is_absolute() and recorded.as_posix().endswith(f"/{Path(model).as_posix()}")
    return str(recorded) if is_it and not Path(model).exists() else model


@dataclass(frozen=True)
class BaseFinder:
    """Looks for a base where the user now says that it is, or else where it was."""

    pretrained: str | None = None
    checkpoint: Path | None = None
    cache_dir: Path | None = None  # remembers the digests of large files

    @classmethod
    def at(cls, place: str | None) -> "BaseFinder":
        """`place` is a pretrained model, a run or a checkpoint."""
        folder = Path(place or "").expanduser()
        if place and folder.is_dir() and not (folder / "config.json").exists():
            return cls(checkpoint=folder)
        return cls(absolute(place))

    def signed(self, source: WeightSource) -> WeightSource:
        return source.model_copy(update={"digest": self._digests(source)[0]})

    def find(self, base: WeightSource) -> WeightSource:
        """Returns `base` at its present place. Raises if it is not there, or has changed."""
        places = [base]
        is_gone = base.checkpoint is not None and not base.checkpoint.exists()
        if base.pretrained and self.pretrained:
            places = [base.model_copy(update={"pretrained": self.pretrained})]
        elif is_gone and (moved := self.checkpoint):
            steps = committed(moved / "checkpoints") or [moved]
            places = [base.model_copy(update={"checkpoint": s.absolute()}) for s in steps]
        was = base.pretrained or base.checkpoint
        key = "model.from_pretrained" if base.pretrained else "checkpoint.finetune_from"
        remedy = f"Restore it, or give its new place as {key} (for an export, as --base)"
        for place in places:
            try:
                if base.digest in self._digests(place):
                    return place
            except USER_ERRORS as error:
                if not is_gone:
                    raise RunError(
                        f"the adapter's base, {was}, cannot be read: {error}. {remedy}"
                    ) from None
        if is_gone:
            elsewhere = f", and {self.checkpoint} has no whole copy" if self.checkpoint else ""
            raise RunError(
                f"the adapter's base, {was}, cannot be read: it has been moved, or pruned by its "
                f"own run's checkpoint.keep_last{elsewhere}. {remedy}"
            )
        raise RunError(
            f"the adapter's base has changed: the weights in {place.pretrained or place.checkpoint}"
            f" are not those that it was trained on, which were in {was}. {remedy}"
        )

    def _digests(self, source: WeightSource) -> list[str | None]:
        """The first is the one to record. Earlier adapters have that of a whole checkpoint."""
        if source.checkpoint:
            checkpoint = open_checkpoint(source.checkpoint)
            return [checkpoint.tensor_digest, checkpoint.digest]
        if source.pretrained is None:
            return [None]
        cache = Cache(self.cache_dir)
        hashes = sorted(map(cache.content_hash, weight_files(source.pretrained, any_form=True)))
        return [hashlib.sha256("".join(hashes).encode()).hexdigest()]
