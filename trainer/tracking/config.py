"""The recipe's `logging` section."""

import re

from pydantic import ConfigDict, SecretStr, field_serializer

from ...data.schema import Name, Section


class _Private(Section):
    # Errors must not quote a rejected value, which may be an API key or a password.
    model_config = ConfigDict(hide_input_in_errors=True)


class WandbConfig(_Private):
    project: Name = "heldout"
    """The W&B project."""
    entity: Name | None = None
    """The team or user that owns the project; by default the account's own."""
    name: Name | None = None
    """The run's display name; by default the last part of `run_dir`."""
    offline: bool = False
    """Write files for `wandb sync` and contact nothing, as `WANDB_MODE=offline` does."""


class MlflowConfig(_Private):
    tracking_uri: SecretStr | None = None
    """A server or a database; by default `MLFLOW_TRACKING_URI`. Saved without credentials."""
    experiment: Name = "heldout"
    """The MLflow experiment, which is created if need be."""
    name: Name | None = None
    """The run's display name; by default the last part of `run_dir`."""

    @field_serializer("tracking_uri")
    def _public_uri(self, uri: SecretStr | None) -> str | None:
        return None if uri is None else without_credentials(uri.get_secret_value())


class CometConfig(_Private):
    project: Name = "heldout"
    """The Comet project."""
    workspace: Name | None = None
    """The workspace that owns the project; by default the account's own."""
    name: Name | None = None
    """The experiment's display name; by default the last part of `run_dir`."""
    offline: bool = False
    """Write an archive for `comet upload` and contact nothing, as `COMET_START_ONLINE=0` does."""


class LoggingConfig(_Private):
    tensorboard: bool = True
    """Write TensorBoard events to `run_dir/tensorboard`."""
    wandb: WandbConfig | None = None
    """Mirror the metrics to Weights & Biases."""
    mlflow: MlflowConfig | None = None
    """Mirror the metrics to MLflow."""
    comet: CometConfig | None = None
    """Mirror the metrics to Comet."""

    @property
    def dashboards(self) -> list[str]:
        return [name for name, setting in self if setting]


def without_credentials(uri: str) -> str:
    """Returns `uri` without its user name, password and query string."""
    # Split by hand, because urlsplit mistakes a "/" or "#" in a password for the end of the host.
    scheme, separator, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    if not rest.startswith("/"):
        rest = rest.rpartition("@")[2]
    return scheme + separator + re.split(r"[?#]", rest)[0]
