"""The way in: opens one entry of `validation.tasks`, and imports the harness only to do so."""

from ...data.errors import how_to_install
from ...data.reading.revisions import Revisions
from ..errors import RunError
from .config import TaskSource
from .task import Prompting, Task


def open_task(
    source: TaskSource,
    prompting: Prompting,
    *,
    label: str,
    trust_remote_code: bool,
    revisions: Revisions | None = None,
) -> Task:
    """Builds a task's requests and tries its grading. Any mistake is an error after `label`.

    `trust_remote_code` is the model's, and holds unless the task has its own.
    """
    try:
        import lm_eval.tasks  # noqa: F401

        from .assembly import assemble
    except ImportError as error:
        raise RunError(
            f"{label}: tasks need lm-evaluation-harness ({error}); {how_to_install('tasks')}"
        ) from None
    is_trusted = trust_remote_code if source.trust_remote_code is None else source.trust_remote_code
    return assemble(source, prompting, label, is_trusted, revisions or Revisions())
