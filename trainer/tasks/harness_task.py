"""Builds the harness's own object for a task, which loads its dataset."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from lm_eval.api.samplers import ContextSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED

from ...data.errors import DataError
from ...data.reading.hub import HUB_ID
from .config import Options
from .generation import merged_generation_kwargs
from .isolation import replaced

_HUB_TIMEOUT_SECONDS = 5


class HarnessTask(ConfigurableTask):  # type: ignore[misc]
    """The harness's task, with errors that say what is wrong with its dataset."""

    def download(self, dataset_kwargs: Options | None = None, **kwargs: Any) -> None:
        config = self.config
        for name, function in self._metric_fn_list.items():  # They are loaded just before this.
            if function is None and not config.process_results:
                raise DataError(
                    f'the metric "{name}" cannot be loaded by the `evaluate` library; check its '
                    "name, and that the Hub can be reached"
                )
        try:
            super().download(dataset_kwargs, **kwargs)
        except Exception as error:  # `datasets` raises many kinds, and wraps the one that tells.
            cause = f"{error}: {error.__cause__}" if error.__cause__ else str(error)
            if datasets.config.HF_HUB_OFFLINE and isinstance(error, ConnectionError):
                cause = "it is not downloaded, and the Hub cannot be reached"
            raise DataError(
                f'the dataset "{config.dataset_path or config.task}" cannot be loaded '
                f"({cause:.400}); check its name and that it can be reached, "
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


@contextmanager
def offline_if_unreachable(configs: Iterable[Options]) -> Iterator[None]:
    """Has `datasets` go straight to its cache, where it would first retry for half a minute."""
    names = [str(config["dataset_path"]) for config in configs if config.get("dataset_path")]
    on_hub = [n for n in names if "/" in n and HUB_ID.fullmatch(n) and not Path(n).exists()]
    is_offline = datasets.config.HF_HUB_OFFLINE
    if on_hub and not is_offline:
        is_offline = not any(_hub_answers(on_hub[0]) for _ in range(2))
    with replaced(datasets.config, "HF_HUB_OFFLINE", is_offline):
        yield


def _hub_answers(dataset: str) -> bool:
    url = f"{datasets.config.HF_ENDPOINT}/datasets/{dataset}/resolve/main/README.md"
    try:
        huggingface_hub.get_session().head(url, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception:  # The client's HTTP library, and so its errors, differ between releases.
        return False
    return True


def build_task(config: Options, kind: type[HarnessTask]) -> Any:
    if "class" not in config:
        task = kind(config=config)
    elif "config" in inspect.signature(config["class"].__init__).parameters:
        task = config["class"](config=config)
    else:
        task = config["class"]()
    if "class" in config and (given := config.get("generation_kwargs")):
        own = task.config.generation_kwargs or {}
        task.set_config("generation_kwargs", merged_generation_kwargs(own, given))
    if config.get("num_fewshot") is not None:
        task.set_config("num_fewshot", config["num_fewshot"])
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return task


def check_examples(task: Any) -> None:
    """Raises if there are too few documents to draw `num_fewshot` examples from."""
    shots, sampler = task.config.num_fewshot or 0, getattr(task, "sampler", None)
    if not shots or sampler is None:
        return
    config, split = task.config, task.fewshot_cfg.split
    # The random sampler draws one more, in case the question is among them, even if both splits are
    # unnamed. The one that takes the first examples leaves out only the question itself.
    draws_spare = split == config.test_split and (split or type(sampler) is ContextSampler)
    if shots > (most := max(len(sampler.df) - bool(draws_spare), 0)):
        raise DataError(
            f"num_fewshot is {shots}, but there are only enough documents for {most}; lower it"
        )


def shows_own_answer(task: Any) -> bool:
    """Whether the harness may draw a question as one of its own examples."""
    config, examples = task.config, task.fewshot_cfg
    if not config.num_fewshot or examples.split == config.test_split:
        return False
    fallback = config.training_split or config.validation_split or config.test_split
    drawn = examples.split or (None if examples.samples else fallback)
    return bool(drawn == (config.test_split or config.validation_split))
