"""Matches the recipe's training sources to those that the run has trained on so far.

A source is known by its content. It may be added, retired, brought back or renamed, and keeps its
place through all of that. It may not change, because its place would then mean other rows.
"""

import logging
from collections.abc import Mapping

from ...data.rows.segments import Blend
from ...data.tokens.corpus import Corpus
from ..errors import RunError
from ..state import TrainedSource, TrainState

log = logging.getLogger(__name__)


def match_sources(state: TrainState, corpora: Mapping[str, Corpus]) -> None:
    """Brings the sources in `state` up to date with `corpora`, or raises if one has changed."""
    blended = {name for segment in state.blend for name in segment.weights}
    known = {name: source for name, source in state.sources.items() if name in blended}
    names = _renamed(known, corpora)
    given = Blend(state.blend).samples(state.consumed_train_samples)
    for name, corpus in corpora.items():
        stays = name in known and name not in names
        if stays and given[name] and known[name].fingerprint != corpus.fingerprint:
            raise RunError(
                f"{corpus.label} has changed since the checkpoint, and this would change its past: "
                f"the run has trained on {given[name]:,} of its samples. Restore it, or give the "
                "new data another name, as a new source. To start from the run's weights, use a "
                "new run_dir with checkpoint.finetune_from"
            )
    for old, new in names.items():
        log.info("Source %s was named %s, and goes on from its place", new, old)
    state.blend = [segment.renamed(names) for segment in state.blend]
    state.steered_shares = {names.get(n, n): s for n, s in state.steered_shares.items()}
    used = {names.get(name, name): source for name, source in known.items() if given[name]}
    state.sources = used | {
        name: TrainedSource(first_name=name, fingerprint=corpus.fingerprint)
        for name, corpus in corpora.items()
        if name not in used
    }


def _renamed(known: Mapping[str, TrainedSource], corpora: Mapping[str, Corpus]) -> dict[str, str]:
    """Returns old name -> new name, for each source whose content is now under a new name."""
    new = {corpus.fingerprint: name for name, corpus in corpora.items() if name not in known}
    return {
        name: new.pop(source.fingerprint)
        for name, source in known.items()
        if source.fingerprint in new
        and (name not in corpora or corpora[name].fingerprint != source.fingerprint)
    }
