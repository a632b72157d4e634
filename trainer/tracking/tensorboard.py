"""Mirrors a run to TensorBoard event files.

TensorBoard's server cannot be told to forget the steps of a crashed attempt, so each start cuts
the event file back to a bookmark that the log still agrees with, and writes the rest again from
`metrics.jsonl`. Without such a bookmark, it writes a new file.
"""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.text import metadata as text_metadata
from tensorboard.summary.writer.record_writer import RecordWriter

from ...checkpointing.atomic import naming
from .event_bookmarks import EventBookmarks
from .keys import BY_SAMPLES, points, series
from .late import is_late
from .measure import LOSS, Measure
from .mirror import MirrorSpec
from .record import Record
from .samples import as_html
from .tracker import LogPosition, OutOfOrder, event_files

_OVERLAYS = {
    "Loss by set": r"(validation|group)/[^/]+/loss$",
    "Change from the baseline by set": r"(validation|group)/[^/]+/(delta|max_regression)$",
    "Loss by training samples": re.escape(BY_SAMPLES) + "/.*/loss$",
}
_SHARES = {"Share of each source": r"train/sources/[^/]+/weight$"}


class TensorboardTracker:
    location: str | None = None

    def __init__(self, spec: MirrorSpec) -> None:
        folder = spec.run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._spec, self._bookmarks = spec, EventBookmarks.to_continue(spec)
        self.start, size = self._bookmarks.last()
        # The file needs a new name, or a running server would go on reading from its old offset.
        path = folder / f"events.out.tfevents.{time.time():.6f}.heldout"
        for earlier in event_files(spec.run_dir):
            if size:
                os.truncate(earlier.rename(path), size)
            else:
                earlier.unlink()
        self._path, self._file = path, path.open("ab")
        self._writer = RecordWriter(self._file)
        self._bookmarks.save(spec, path)
        self._limits, self._metrics = self._bookmarks.limits, self._bookmarks.metrics
        self._last_steps: dict[str, int] = {}
        if not size:
            self._write([Event(file_version="brain.Event:2")])
        self._write([Event(summary=self._layout())])

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        """Does nothing, because TensorBoard needs no credentials."""

    def send(self, records: Sequence[Record]) -> None:
        if self._adds_charts(records):
            self._write([Event(summary=self._layout())])  # the latest layout is shown
        for record in records:
            # The server would drop the series' points from this step on.
            last = self._last_steps.get(series(record), -1)
            if is_late(record) and (self.start.offset or record["step"] <= last):
                raise OutOfOrder
            self._last_steps[series(record)] = record["step"]
            summaries: dict[int, Summary] = {}
            for key, x, value in points(record):
                summaries.setdefault(x, Summary()).value.add(tag=key, simple_value=value)
            if record["kind"] == "sample":
                summaries[record["step"]] = _text(series(record), as_html(record))
            self._write(Event(step=x, summary=summary) for x, summary in summaries.items())

    def reached(self, position: LogPosition) -> None:
        if self._bookmarks.is_due(position):
            with naming(self._path):
                os.fsync(self._file.fileno())
            self._bookmarks.marks.append((position, self._file.tell()))
            self._bookmarks.save(self._spec, self._path)

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _adds_charts(self, records: Sequence[Record]) -> bool:
        """Notes the budgets and the tasks among `records`, and returns whether any is new."""
        before = len(self._limits), sum(map(len, self._metrics.values()))
        for record in records:
            if (measure := Measure.of(record)) != LOSS:
                self._metrics.setdefault(measure.unfiltered().name, set()).add(series(record))
            if record.get("max_regression") is not None:
                field = "max_regression" if measure == LOSS else "delta_limit"
                self._limits[series(record)] = field
        return before != (len(self._limits), sum(map(len, self._metrics.values())))

    def _layout(self) -> Summary:
        """Describes the Custom Scalars tab."""
        budgets = {
            f"{prefix}: change and budget": f"{re.escape(prefix)}/(delta|{field})$"
            for prefix, field in sorted(self._limits.items())
        }
        categories = {"All sets": _OVERLAYS, "Budgets and shares": budgets | _SHARES}
        # Each metric has its own charts, as an accuracy cannot share an axis with a perplexity.
        for metric, prefixes in sorted(self._metrics.items()):
            any_task = f"({'|'.join(map(re.escape, sorted(prefixes)))})"
            categories[f"Tasks: {metric}"] = {
                f"{metric} by task": f"{any_task}/value$",
                f"Change in {metric} from the baseline": f"{any_task}/delta$",
            }
        layout = layout_pb2.Layout(category=[_category(*entry) for entry in categories.items()])
        about = metadata.create_summary_metadata()
        return _string(metadata.CONFIG_SUMMARY_TAG, about, layout.SerializeToString())

    def _write(self, events: Iterable[Event]) -> None:
        with naming(self._path):
            for event in events:
                event.wall_time = time.time()
                self._writer.write(event.SerializeToString())
            self._writer.flush()


def _category(title: str, patterns: Mapping[str, str]) -> layout_pb2.Category:
    charts = [
        layout_pb2.Chart(title=name, multiline=layout_pb2.MultilineChartContent(tag=[pattern]))
        for name, pattern in patterns.items()
    ]
    return layout_pb2.Category(title=title, chart=charts)


def _text(tag: str, markdown: str) -> Summary:
    return _string(tag, text_metadata.create_summary_metadata(tag, ""), markdown.encode())


def _string(tag: str, about: SummaryMetadata, value: bytes) -> Summary:
    summary = Summary()
    tensor = TensorProto(dtype="DT_STRING", string_val=[value])
    summary.value.add(tag=tag, metadata=about, tensor=tensor)
    return summary
