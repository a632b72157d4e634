"""Matches the recipe's training sources to those that the run has trained on so far.

A source is known by its content. It may be added, retired, brought back or renamed, and keeps its
place through all of that. It may not change, because its place would then mean other rows.
"""

import hashlib
import json
import logging
from collections.abc import Mapping

from ...data.rows.segments import Blend
from ...data.tokens.corpus import Corpus
from ..errors import RunError, listed
from ..state import TrainedSource, TrainState

log = logging.getLogger(__name__)


def described(
    corpora: Mapping[str, Corpus], whole: Mapping[str, Corpus]
) -> dict[str, TrainedSource]:
    """Describes new sources. `whole` are their `corpora` before any part was held out."""
    return {
        name: TrainedSource(
            first_name=name,
            fingerprint=corpus.fingerprint,
            files_fingerprint=whole[name].fingerprint,
            file_hashes=" ".join(_file_hashes(corpus).values()),
        )
        for name, corpus in corpora.items()
    }


def split_anew(sources: Mapping[str, TrainedSource], state: TrainState) -> list[str]:
    """Returns the sources whose files a run has trained on, but with another part held out."""
    given = Blend(state.blend).samples(state.consumed_train_samples)
    trained = [source for name, source in state.sources.items() if given[name]]
    files = {source.files_fingerprint for source in trained}
    parts = {source.fingerprint for source in state.sources.values()}
    return [
        name
        for name, source in sources.items()
        if source.files_fingerprint in files and source.fingerprint not in parts
    ]


def match_sources(
    state: TrainState, sources: Mapping[str, TrainedSource], corpora: Mapping[str, Corpus]
) -> None:
    """Brings `state` up to date with the recipe's `sources`, or raises if one has changed."""
    if split := split_anew(sources, state):
        raise RunError(
            f"{corpora[split[0]].label}: the run has trained on these files with another holdout, "
            "so a new one could hold documents that the model has seen. Restore holdout, and give "
            "validation.sets other files"
        )
    blended = {name for segment in state.blend for name in segment.weights}
    known = {name: source for name, source in state.sources.items() if name in blended}
    names = _renamed(known, sources)
    given = Blend(state.blend).samples(state.consumed_train_samples)
    for name, source in sources.items():
        stays = name in known and name not in names
        if stays and given[name] and known[name].fingerprint != source.fingerprint:
            raise RunError(
                f"{corpora[name].label} has changed since the checkpoint"
                f"{_changed_files(corpora[name], known[name])}, and this would change its past: "
                f"the run has trained on {given[name]:,} of its samples. Restore it, or give the "
                "new data another name, as a new source. To start from the run's weights, use a "
                "new run_dir with checkpoint.finetune_from"
            )
    for old, new in names.items():
        log.info("Source %s was named %s, and goes on from its place", new, old)
    state.blend = [segment.renamed(names) for segment in state.blend]
    state.steered_shares = {names.get(n, n): s for n, s in state.steered_shares.items()}
    used = {names.get(name, name): source for name, source in known.items() if given[name]}
    state.sources = {**sources, **used}


def _file_hashes(corpus: Corpus) -> dict[str, str]:
    """Returns a short hash of each file's tokens, by its name. Small files may share one."""
    hashes = {}
    for shard in corpus.store.shards:
        first, last = shard.paths[0], shard.files[-1].path
        content = shard.entry.summary.remainders or shard.hashes
        name = str(first) if first == last else f"{first} to {last}"
        hashes[name] = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]
    return hashes


def _changed_files(corpus: Corpus, before: TrainedSource) -> str:
    """Names the files that the run did not have. An early run stored no hashes to tell by."""
    known, now = before.file_hashes.split(), _file_hashes(corpus)
    same = set(known)
    if not (paths := [path for path, digest in now.items() if digest not in same]):
        return f" (it has lost {len(known) - len(now):,} file(s))" * (len(now) < len(known))
    return f" ({'in' if known else 'among'} {listed(paths, 3)})"


def _renamed(
    known: Mapping[str, TrainedSource], now: Mapping[str, TrainedSource]
) -> dict[str, str]:
    """Returns old name -> new name, for each source whose content is now under a new name."""
    new = {source.fingerprint: name for name, source in now.items() if name not in known}
    return {
        name: new.pop(source.fingerprint)
        for name, source in known.items()
        if source.fingerprint in new
        and (name not in now or now[name].fingerprint != source.fingerprint)
    }
