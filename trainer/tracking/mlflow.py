"""Mirrors a run to MLflow.

Each connection first asks the server which steps it already has, so an outage leaves neither gaps
nor duplicates.
"""

import json
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

from ..errors import RunError
from .config import without_credentials
from .keys import flat_params, points, series
from .late import is_late
from .ledger import Ledger
from .measure import Measure
from .mirror import MirrorSpec
from .record import Record
from .samples import as_plain_text
from .tracker import run_name

_ID_TAG = "heldout.run_id"
_LONGEST_VALUE = 6000
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


class MlflowTracker:
    def __init__(self, spec: MirrorSpec) -> None:
        assert spec.config.mlflow
        config, uri = spec.config.mlflow, _uri(spec)
        self._client = mlflow.MlflowClient(uri)
        run = self._find_or_create(config.experiment, config.name or run_name(spec), Ledger(spec))
        self._run_id = run.info.run_id
        self.location: str | None = f"run {self._run_id} at {without_credentials(uri)}"
        latest = run.data.to_proto().metrics
        self._last_x: dict[str, int] = {metric.key: metric.step for metric in latest}
        self._steps_had: dict[str, set[int]] = {}
        self._files_had: dict[str, set[str]] = {}
        self._samples: deque[Record] = deque()  # not stored yet
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_params(spec, run)

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        if _uri(spec).startswith(_DATABASES):
            return  # connecting migrates a new database, and the time limit could interrupt that
        try:
            client = mlflow.MlflowClient(_uri(spec))
        except UnsupportedModelRegistryStoreURIException as error:
            raise RunError("tracking_uri is neither a server nor a database") from error
        try:
            client.search_experiments(max_results=1)
        except MlflowException as error:
            if error.get_http_status_code() in (401, 403):  # type: ignore[no-untyped-call]
                raise RunError(
                    "the server refused the credentials; set MLFLOW_TRACKING_TOKEN, or "
                    "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
                ) from error

    def send(self, records: Sequence[Record]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, float(value), now, x)
            for record in records
            for key, x, value in points(record)
            if x > self._last_x.get(key, -1) or self._fills_a_gap(record)
        ]
        self._client.log_batch(self._run_id, metrics, synchronous=True)
        has_failed = bool(self._samples)
        self._samples.extend(record for record in records if record["kind"] == "sample")
        # Files go to an artifact store, which may be out of reach when the server is not. That
        # must not hold up the metrics, so after a failure the samples wait for `close`.
        if not has_failed:
            with suppress(Exception):
                self._store_samples()

    def close(self, *, failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if failed else "FINISHED")
        try:
            self._store_samples()
        except Exception as error:  # each kind of store raises its own
            raise RunError(f"the sample answers could not be stored: {error}") from error

    def _store_samples(self) -> None:
        while self._samples:
            record = self._samples[0]
            if (folder := series(record)) not in self._files_had:
                listed = self._client.list_artifacts(self._run_id, folder)
                self._files_had[folder] = {file.path for file in listed}
            if (path := f"{folder}/step-{record['step']:08d}.txt") not in self._files_had[folder]:
                self._client.log_text(self._run_id, as_plain_text(record), path)
            self._samples.popleft()

    def _fills_a_gap(self, record: Record) -> bool:
        """Returns whether `record` is a late one whose step the server lacked on connecting."""
        if not is_late(record):
            return False
        if (name := series(record)) not in self._steps_had:
            key = f"{name}/{Measure.of(record).field}"
            history = self._client.get_metric_history(self._run_id, key)
            self._steps_had[name] = {metric.step for metric in history}
        return record["step"] not in self._steps_had[name]

    def _find_or_create(self, experiment: str, name: str, ledger: Ledger) -> Run:
        found = self._client.get_experiment_by_name(experiment)
        where = found.experiment_id if found else self._client.create_experiment(experiment)
        # Search by our own tag: if the reply to `create_run` was lost, MLflow's run id is unknown.
        runs = self._client.search_runs([where], f"tags.`{_ID_TAG}` = '{ledger.run_id}'")
        if runs:
            return self._client.get_run(runs[0].info.run_id)
        return self._client.create_run(where, tags={_ID_TAG: ledger.run_id}, run_name=name)

    def _log_params(self, spec: MirrorSpec, run: Run) -> None:
        params, tags = [], []
        for key, value in flat_params(spec.params).items():
            text = (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            edited = f"edited.{key}"
            if key not in run.data.params:
                params.append(Param(key, text))
            elif text != run.data.tags.get(edited, run.data.params[key]):
                tags.append(RunTag(edited, text))  # MLflow never lets a param change
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)


def _uri(spec: MirrorSpec) -> str:
    assert spec.config.mlflow
    uri = spec.config.mlflow.tracking_uri
    return uri.get_secret_value() if uri else mlflow.get_tracking_uri()
