"""Runs validation sets through the engine and sums the loss of each document.

Each replica adds its losses to a table on the device that has a column for each document. The
tables are reduced to rank 0 once, after the last batch. Only float64 sums and counts are kept,
never means, so the way that rows are batched does not change how they are weighted.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from ...data.rows.batch import Batch, LocalBatch
from ...data.rows.row import NO_TARGET
from .. import devices
from ..engine.backoff import Backoff
from ..engine.batch_plan import BatchPlan
from ..engine.engine import Engine
from ..engine.micro_batch import MicroBatch, row_totals
from ..errors import RunError
from ..tracking.console import Console
from .evaluator import Score
from .sets import FileSet, LoaderSet
from .statistics import DocumentScores


class Scorer:
    """The evaluator of losses.

    With `mix_sets`, rows of several file sets can share a micro-batch, so small sets need no filler
    rows. That requires a model without auxiliary losses, because those are reported for a whole
    micro-batch and cannot be divided among its rows.

    `most_rows` is the most that one round has. Tasks may share a larger plan than that, which a
    compiled model or a pipeline would fill with padding.
    """

    def __init__(
        self,
        engine: Engine,
        backoff: Backoff,
        console: Console,
        interrupted: Callable[[], bool],
        mix_sets: bool,
        most_rows: int | None = None,
    ) -> None:
        self._engine, self._backoff, self._console = engine, backoff, console
        self._interrupted, self._mix_sets = interrupted, mix_sets
        self._mesh, self._most_rows = engine.mesh, most_rows

    def score(
        self,
        sets: Sequence[FileSet | LoaderSet],
        counters: Mapping[str, int],
        done: Collection[str] = (),
    ) -> dict[str, Score]:
        scores: dict[str, Score] = {}
        for _, members in groupby(
            sets, lambda s: (self._mix_sets and type(s) is FileSet) or s.name
        ):
            together = list(members)
            if all(member.name in done for member in together):
                continue
            started = time.perf_counter()
            if isinstance(together[0], LoaderSet):
                found = self._score_loader(together[0])
            else:
                files = [member for member in together if isinstance(member, FileSet)]
                found = self._score_files(files, counters, done)
            seconds, samples = time.perf_counter() - started, sum(s.samples for s in found.values())
            for score in found.values():
                score.seconds = seconds * score.samples / samples
            scores |= found
        return scores

    @property
    def _plan(self) -> BatchPlan:
        plan, rows = self._backoff.plan, self._most_rows
        plan = plan.limited_to(rows) if rows else plan
        return plan.in_passes(self._engine.passes_at_once, rows or plan.global_batch_size)

    @property
    def _rows_at_once(self) -> int:
        return self._plan.forward_size * self._engine.passes_at_once

    def _forward(self, local_batch: LocalBatch) -> list[MicroBatch]:
        return self._backoff.run(lambda _: self._engine.score(local_batch, self._plan))

    def _score_files(
        self, sets: Sequence[FileSet], counters: Mapping[str, int], done: Collection[str]
    ) -> dict[str, Score]:
        starts = [counters.get(s.name, 0) - s.samples_per_round * (s.name in done) for s in sets]
        windows = [s.schedule.window(at, len(s.rows)) for s, at in zip(sets, starts, strict=True)]
        queue = [(index, row) for index, window in enumerate(windows) for row in window]
        ends = list(accumulate(map(len, windows)))
        first_document = [0, *accumulate(len(s.rows.corpus) for s in sets)]
        # The table has a column for each document: nats, nats without closing tokens, and targets.
        device = self._mesh.device
        table = torch.zeros(3, first_document[-1], dtype=torch.float64, device=device.location)
        width, aux = sets[0].rows.seq_len, []

        # A resumed round runs again the finished sets' rows that share a micro-batch with others,
        # so that those are rounded as they would have been without the stop.
        at = next(place for place, (index, _) in enumerate(queue) if sets[index].name not in done)
        at -= at % self._rows_at_once
        with self._engine.scoring():
            while at < len(queue) and not self._interrupted():
                chunk = queue[at : at + self._rows_at_once]
                mine = chunk[self._mesh.replica :: self._mesh.layout.replicas]
                rows = [sets[index].rows[row] for index, row in mine]
                batch = Batch.stack(rows, width)
                micro_batches = self._forward(LocalBatch(batch, self._plan.sizes(len(chunk))))
                aux += [m.aux for m in micro_batches if m.aux]
                if self._engine.reports_loss and rows:
                    offsets = torch.tensor([first_document[index] for index, _ in mine])
                    is_text = torch.from_numpy(np.stack([row.is_text for row in rows]))
                    _add_by_document(table, batch, offsets, is_text, micro_batches)
                at += len(chunk)
                current, size = chunk[-1][0], len(windows[chunk[-1][0]])
                self._console.scoring(sets[current].name, size - (ends[current] - at), size)

        totals, scores = self._mesh.world.sum_on_first(table), {}
        for i, entry in enumerate(sets):
            if ends[i] <= at and entry.name not in done:
                score = Score(len(windows[i]))
                if totals is not None:
                    columns = totals[:, first_document[i] : first_document[i + 1]]
                    score = _file_score(entry, columns, score.samples)
                scores[entry.name] = score
        for result in () if self._mix_sets else scores.values():
            result.aux = self._engine.auxiliary(aux, result.targets)
        return scores

    def _score_loader(self, entry: LoaderSet) -> dict[str, Score]:
        """Scores a user's loader. Each row is a document, identified by a hash of its tokens."""
        keys: list[int] = []
        counts, sums, aux = [], [], []
        taken = np.zeros(self._mesh.layout.replicas, np.int64)  # each replica's rows
        with self._engine.scoring():
            for local_batch in self._local_batches(entry):
                if self._interrupted():
                    return {}
                micro_batches = self._forward(local_batch)
                aux += [m.aux for m in micro_batches if m.aux]
                if self._engine.reports_loss:
                    keys += map(_row_key, local_batch.batch.inputs, local_batch.batch.targets)
                    nats, targets = row_totals(micro_batches)
                    sums.append(nats)
                    counts += targets
                taken += local_batch.sizes
                self._console.scoring(entry.name, int(taken.sum()), entry.schedule.limit)

        # The table has a column for each row: its key, its float64 nats viewed as int64, and its
        # targets. Each replica fills in only its own columns, so summing the tables is exact.
        device, samples = self._mesh.device, int(taken.sum())
        table = torch.zeros(3, samples, dtype=torch.int64, device=device.location)
        if keys:
            mine = table.narrow(1, int(taken[: self._mesh.replica].sum()), len(keys))
            mine[0], mine[2] = device.upload(torch.tensor([keys, counts]))
            mine[1] = torch.cat(sums).view(torch.int64)
        rows = self._mesh.world.sum_on_first(table)
        result = Score(samples) if rows is None else _loader_score(rows)
        result.aux = self._engine.auxiliary(aux, result.targets)
        if entry.schedule.rolling:
            entry.committed = entry.loader.state_dict()
        return {entry.name: result}

    def _local_batches(self, entry: LoaderSet) -> Iterator[LocalBatch]:
        loader, limit = entry.loader, entry.schedule.limit
        if not entry.schedule.rolling or not loader.passes:
            loader.start_pass(seed=0)
        began, until, samples = loader.taken, None, 0
        while limit is None or samples < limit:
            wanted = self._plan.global_batch_size
            if local_batch := loader.take(
                wanted if limit is None else min(wanted, limit - samples), until
            ):
                samples += sum(local_batch.sizes)
                yield local_batch
            elif any(began) and until is None and not loader.single_pass:
                loader.start_pass(seed=0)  # wrap around, up to the row where this round began
                until = began
            elif samples and not (any(began) and loader.single_pass):
                return
            else:
                raise RunError(
                    f"validation set {entry.name}: its loader ran dry after {samples} samples of "
                    "this round. A loader must have data, and either restart when iterated again "
                    "or hold the provider's `samples_needed` for the whole run"
                )


def _add_by_document(
    table: Tensor,
    batch: Batch,
    offsets: Tensor,
    is_text: Tensor,
    micro_batches: Sequence[MicroBatch],
) -> None:
    device = devices.of(table.device)
    nats = torch.cat(
        [m.nats[:, : batch.width] for m in micro_batches if m.nats is not None]
    ).double()
    documents = device.upload(batch.document_ids.clamp(min=0) + offsets[:, None])
    text = torch.where(device.upload(is_text), nats, 0)
    present = device.upload(batch.targets != NO_TARGET)
    table.index_add_(1, documents.flatten(), torch.stack([nats, text, present]).flatten(1))


def _file_score(entry: FileSet, totals: Tensor, samples: int) -> Score:
    nats, text_nats, targets = totals.numpy()
    corpus = entry.rows.corpus
    whole = np.flatnonzero((targets == corpus.targets) & (targets > 0))
    return Score(
        samples,
        float(nats.sum()),
        int(targets.sum()),
        int(np.count_nonzero(targets)),
        DocumentScores(whole, nats[whole], corpus.targets[whole]),
        text_nats[whole],
        int(corpus.utf8_bytes[whole].sum()),
    )


def _loader_score(table: Tensor) -> Score:
    columns = table[0].tolist(), table[1].view(torch.float64).tolist(), table[2].tolist()
    rows = sorted(row for row in zip(*columns, strict=True) if row[2])
    seen: Counter[int] = Counter()
    documents = []
    for key, _, _ in rows:  # equal rows stay separate documents
        documents.append(key + seen[key])
        seen[key] += 1
    whole = DocumentScores(
        np.array(documents, np.int64),
        np.array([row[1] for row in rows], np.float64),
        np.array([row[2] for row in rows], np.int64),
    )
    nats, targets = float(whole.nats.sum()), int(whole.targets.sum())
    return Score(table.shape[1], nats, targets, len(whole), whole)


def _row_key(inputs: Tensor, targets: Tensor) -> int:
    """Hashes a row without its padding, so that it has the same key on any rank, in any round."""
    length = len(np.trim_zeros((targets != NO_TARGET).numpy(), "b"))
    content = inputs[:length].numpy().tobytes() + targets[:length].numpy().tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
