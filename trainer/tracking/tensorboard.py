"""Mirrors a run to TensorBoard event files.

TensorBoard's server cannot be told to forget the steps of a crashed attempt, so each start deletes
the old event file and writes a new one from `metrics.jsonl`.
"""

import re
import time
from collections.abc import Iterable, Mapping, Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.summary.writer.record_writer import RecordWriter

from .keys import BY_SAMPLES, points, series
from .late import is_late
from .mirror import MirrorSpec
from .record import Record
from .tracker import OutOfOrder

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
        for stale in folder.glob("events.out.tfevents.*.heldout"):
            stale.unlink()
        # The file needs a new name, or a running server would go on reading from its old offset.
        path = folder / f"events.out.tfevents.{time.time():.6f}.heldout"
        self._writer = RecordWriter(path.open("wb"))
        self._budgeted: set[str] = set()
        self._last_steps: dict[str, int] = {}
        self._write([Event(file_version="brain.Event:2"), Event(summary=_layout(self._budgeted))])

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        """Does nothing, because TensorBoard needs no credentials."""

    def send(self, records: Sequence[Record]) -> None:
        budgeted = {series(r) for r in records if r.get("max_regression") is not None}
        if budgeted - self._budgeted:
            self._budgeted |= budgeted
            self._write([Event(summary=_layout(self._budgeted))])  # the latest layout is shown
        for record in records:
            # The server would drop the series' points from this step on.
            if is_late(record) and record["step"] <= self._last_steps.get(series(record), -1):
                raise OutOfOrder
            self._last_steps[series(record)] = record["step"]
            summaries: dict[int, Summary] = {}
            for key, x, value in points(record):
                summaries.setdefault(x, Summary()).value.add(tag=key, simple_value=value)
            self._write(Event(step=x, summary=summary) for x, summary in summaries.items())

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write(self, events: Iterable[Event]) -> None:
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


def _layout(budgeted: Iterable[str]) -> Summary:
    """Describes the Custom Scalars tab. `budgeted` has the key prefix of each set with a budget."""
    budgets = {
        f"{prefix}: change and budget": re.escape(prefix) + "/(delta|max_regression)$"
        for prefix in sorted(budgeted)
    }
    categories = {"All sets": _OVERLAYS, "Budgets and shares": budgets | _SHARES}
    layout = layout_pb2.Layout(category=[_category(*entry) for entry in categories.items()])
    summary = Summary()
    summary.value.add(
        tag=metadata.CONFIG_SUMMARY_TAG,
        metadata=metadata.create_summary_metadata(),
        tensor=TensorProto(dtype="DT_STRING", string_val=[layout.SerializeToString()]),
    )
    return summary
