"""A missing extra is named with a command for this environment. check_install.sh runs one."""

import re
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from heldout.data.tokens.images.processor import ImageProcessor
from heldout.trainer import DataError, RunError
from heldout.trainer.model.hf.configs import load_transformers_config
from heldout.trainer.tasks.opening import open_task
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import check_dashboards
from tests.test_docs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def installs(message):
    """The packages that the command in an error message adds to this interpreter."""
    *command, wanted = shlex.split(re.search("install it with `(.*?)`", message)[1])
    assert command == [sys.executable, "-m", "pip", "install"]
    requirement = Requirement(wanted)
    assert requirement.name == PROJECT["name"]
    (extra,) = requirement.extras
    return {Requirement(line).name for line in PROJECT["optional-dependencies"][extra]}


def open_a_model():
    load_transformers_config("gpt2", {}, False)


def open_images():
    ImageProcessor(lambda name: {}, b"", {}).cache_key()


def open_a_task():
    open_task(None, None, label="validation.tasks.piqa", trust_remote_code=False)


@pytest.mark.parametrize(
    ("module", "package", "use"),
    [
        ("transformers", "transformers", open_a_model),
        ("transformers", "transformers", open_images),
        ("PIL", "pillow", open_images),
        ("lm_eval", "lm-eval", open_a_task),
    ],
)
def test_a_missing_library_is_named_with_its_command(module, package, use, monkeypatch):
    for name in {module, *(name for name in sys.modules if name == f"{module}.tasks")}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(sys, "executable", "/my venv/bin/python")
    with pytest.raises((RunError, DataError)) as raised:
        use()
    assert package in installs(str(raised.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "package"), [("wandb", "wandb"), ("mlflow", "mlflow"), ("comet", "comet_ml")]
)
def test_a_missing_dashboard_is_named_with_its_command(section, package, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules[{package!r}] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # a dashboard has a process of its own
    with pytest.raises(RunError, match=rf"^logging\.{section}: ") as raised:
        check_dashboards(LoggingConfig.model_validate({section: {}}))
    assert package in installs(str(raised.value))
