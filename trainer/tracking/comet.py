"""Mirrors a run to Comet."""

from collections.abc import Sequence

import comet_ml
from comet_ml.config.config_api import get_config

from ..errors import RunError
from .keys import flat_params, points, series
from .ledger import Ledger
from .mirror import MirrorSpec
from .record import Record
from .samples import as_plain_text
from .tracker import folder, run_name


class CometTracker:
    def __init__(self, spec: MirrorSpec) -> None:
        assert spec.config.comet
        config, archives = spec.config.comet, folder(spec) / "comet"
        self._online = _is_online(spec)
        self._ledger = Ledger(spec, self._online, config.workspace, config.project)
        self._experiment = comet_ml.start(
            experiment_key=self._ledger.run_id,
            mode="get_or_create",
            online=self._online,
            project_name=config.project,
            workspace=config.workspace,
            experiment_config=comet_ml.ExperimentConfig(
                name=config.name or run_name(spec),
                offline_directory=str(archives),
                # These would describe this process, not the trainer.
                auto_output_logging=False,  # type: ignore[arg-type]
                auto_log_co2=False,
                log_code=False,
                log_git_patch=False,
                parse_args=False,
            ),
        )
        if not self._experiment.alive:  # Comet only logs this failure, and does not raise
            raise RunError("could not start the experiment; check the API key and the service")
        self.location = self._experiment.url if self._online else f"offline in {archives}"
        self._experiment.log_parameters(flat_params(spec.params))

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        if _is_online(spec) and not get_config("comet.api_key"):
            raise RunError(
                "no API key; run `comet login`, set COMET_API_KEY or set `offline: true`"
            )

    def send(self, records: Sequence[Record]) -> None:
        for record in self._ledger.take_unsent(records):
            for key, x, value in points(record):
                self._experiment.log_metric(key, value, step=x)
            if record["kind"] == "sample":
                about = {"key": series(record)}
                self._experiment.log_text(as_plain_text(record), record["step"], about)
        if self._online and self._experiment.flush():
            self._ledger.save()

    def close(self, *, failed: bool) -> None:
        if self._online and not self._experiment.flush():
            raise RunError("some metrics were not delivered")
        self._experiment.end()
        self._ledger.save()  # offline, nothing exists until the archive is written


def _is_online(spec: MirrorSpec) -> bool:
    assert spec.config.comet
    by_default = get_config().get_bool(None, "comet.start.online", True, None)
    return not spec.config.comet.offline and bool(by_default)
