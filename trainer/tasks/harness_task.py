"""Builds the harness's own object for a task, which loads its dataset."""

import inspect
from typing import Any

from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED

from ...data.errors import DataError
from .config import Options


class HarnessTask(ConfigurableTask):  # type: ignore[misc]
    """The harness's task, with errors that say what is wrong with its dataset."""

    def download(self, dataset_kwargs: Options | None = None, **kwargs: Any) -> None:
        config = self.config
        try:
            super().download(dataset_kwargs, **kwargs)
        except Exception as error:  # `datasets` raises many kinds, and wraps the one that tells.
            cause = f": {error.__cause__}" if error.__cause__ else ""
            raise DataError(
                f'the dataset "{config.dataset_path or config.task}" cannot be loaded '
                f"({f'{error}{cause}':.400}); check its name and that it can be reached, "
                "or give a copy of its questions as path"
            ) from None
        scored = "test_split" if config.test_split else "validation_split"
        if (split := config[scored]) not in self.dataset:
            raise DataError(
                f'the dataset has no split "{split}"; set {scored} to one of '
                f"{', '.join(map(str, self.dataset))}"
            )
        examples = self.fewshot_cfg.split or config.training_split or config.validation_split
        if examples and examples not in self.dataset and not self.fewshot_cfg.samples:
            raise DataError(
                f'the dataset has no split "{examples}" for examples; set fewshot_split to one of '
                f"{', '.join(map(str, self.dataset))}"
            )

    @property
    def eval_docs(self) -> Any:
        if not len(docs := super().eval_docs):
            raise DataError("it has no questions; check its split, and any process_docs")
        return docs


def build_task(config: Options, kind: type[HarnessTask]) -> Any:
    if "class" not in config:
        task = kind(config=config)
    elif "config" in inspect.signature(config["class"].__init__).parameters:
        task = config["class"](config=config)
    else:
        task = config["class"]()
    if config.get("num_fewshot") is not None:
        task.set_config("num_fewshot", config["num_fewshot"])
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return task


def check_examples(task: Any) -> None:
    """Raises if there are too few documents to draw `num_fewshot` examples from."""
    shots, sampler = task.config.num_fewshot or 0, getattr(task, "sampler", None)
    if not shots or sampler is None:
        return
    leaves_itself_out = task.fewshot_cfg.split == task.config.test_split
    if shots > (most := max(len(sampler.df) - leaves_itself_out, 0)):
        raise DataError(
            f"num_fewshot is {shots}, but there are only {most} "
            f"{'other questions' if leaves_itself_out else 'examples'} to draw; lower it"
        )


def shows_own_answer(task: Any) -> bool:
    """Whether the harness may draw a question as one of its own examples."""
    config, examples = task.config, task.fewshot_cfg
    if not config.num_fewshot or examples.split == config.test_split:
        return False
    fallback = config.training_split or config.validation_split or config.test_split
    drawn = examples.split or (None if examples.samples else fallback)
    return bool(drawn == (config.test_split or config.validation_split))
