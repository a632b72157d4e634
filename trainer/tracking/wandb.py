"""Mirrors a run to Weights & Biases."""

import json
from collections.abc import Sequence

import wandb

from ..errors import RunError
from .keys import BY_SAMPLES, BY_STEP, points, series
from .late import is_late
from .ledger import Ledger
from .mirror import MirrorSpec
from .record import Record
from .samples import as_html
from .tracker import folder, run_name

_RECEIVED, _RECEIVED_LATE = "heldout_last_steps", "heldout_late_steps"


class WandbTracker:
    def __init__(self, spec: MirrorSpec) -> None:
        assert spec.config.wandb
        config, offline = spec.config.wandb, _is_offline(spec)
        server = None if offline else wandb.setup().settings.base_url
        self._ledger = Ledger(spec, server, config.entity, config.project)
        self._run = wandb.init(
            id=self._ledger.run_id,
            resume="allow",
            project=config.project,
            entity=config.entity,
            name=config.name or run_name(spec),
            dir=folder(spec),
            mode="offline" if config.offline else None,
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,  # it would describe this process, not the trainer
                finish_timeout=spec.closing_seconds or 600,
                finish_timeout_raises=True,
            ),
        )
        self.location = f"offline in {self._run.settings.sync_dir}" if offline else self._run.url
        self._run.config.update(spec.params, allow_val_change=True)  # type: ignore[no-untyped-call]
        # Define our own x axes, because W&B drops a row whose `step=` is lower than the last one,
        # as a validation set's step can be after a resume.
        for kind in BY_STEP:
            self._run.define_metric(f"{kind}/*", step_metric="step")
        self._run.define_metric(f"{BY_SAMPLES}/*", step_metric="samples")
        # Only a clean close saves the ledger's steps. After a crash, the server's copy is newer.
        received = self._run.summary.get(_RECEIVED, "{}")  # type: ignore[no-untyped-call]
        self._ledger.last_steps |= json.loads(received)
        late = self._run.summary.get(_RECEIVED_LATE, "{}")  # type: ignore[no-untyped-call]
        self._ledger.late_steps |= json.loads(late)
        self._newest: dict[str, Record] = {}  # of each series
        self._filled_in: set[str] = set()

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        if not _is_offline(spec) and not wandb.login(verify=False, prompt=False):
            raise RunError(
                "no API key; run `wandb login`, set WANDB_API_KEY or set `offline: true`"
            )

    def send(self, records: Sequence[Record]) -> None:
        for record in records:
            if record["step"] >= self._newest.get(series(record), record)["step"]:
                self._newest[series(record)] = record
        unsent = list(self._ledger.take_unsent(records))
        for record in unsent:
            self._run.log(_row(record) | _media(record))
        self._filled_in |= {series(record) for record in unsent if is_late(record)}
        if any(map(is_late, unsent)):
            self._run.summary[_RECEIVED_LATE] = json.dumps(self._ledger.late_steps)
        self._run.summary[_RECEIVED] = json.dumps(self._ledger.last_steps)

    def close(self, *, failed: bool) -> None:
        # The summary has the values that were logged last, which a late record's are not.
        restored = self._filled_in and self._filled_in | ({"train"} & self._newest.keys())
        for record in sorted((self._newest[name] for name in restored), key=lambda r: r["step"]):
            self._run.summary.update(_row(record))
        self._run.finish(exit_code=int(failed))
        self._ledger.save()
        wandb.teardown()


def _row(record: Record) -> dict[str, float]:
    row = {"step": record["step"]}
    for key, x, value in points(record, ignores_case=True):
        row[key] = value
        if key.startswith(BY_SAMPLES):
            row["samples"] = x
    return row


def _media(record: Record) -> dict[str, wandb.Html]:
    return {series(record): wandb.Html(as_html(record))} if record["kind"] == "sample" else {}


def _is_offline(spec: MirrorSpec) -> bool:
    assert spec.config.wandb
    return spec.config.wandb.offline or wandb.setup().settings.mode in ("offline", "disabled")
