"""Keeps the harness and a task's code from disturbing the process that trains.

They draw from the global random generators, print, log and show progress bars. They also render
templates with plain Jinja, in which a template can run any Python.
"""

import logging
import random
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import datasets
import huggingface_hub.utils
import lm_eval.utils
import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from .config import Options
from .templates import sandbox

_CHATTY = ("lm_eval", "datasets", "evaluate", "huggingface_hub", "httpx", "sacrebleu", "absl")


@contextmanager
def isolated() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_seeded_as_the_harness())
        stack.enter_context(_without_logs())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Downloads draw their bars from other threads, which are not muted.
        for library in (datasets, huggingface_hub.utils):
            if not library.are_progress_bars_disabled():
                stack.callback(library.enable_progress_bars)
                library.disable_progress_bars()
        stack.enter_context(replaced(lm_eval.utils, "env", sandbox()))
        # Otherwise `datasets` reports each load to a server, even of a local file.
        stack.enter_context(replaced(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        for name in ("stdout", "stderr"):
            stream = _MutedStream(getattr(sys, name))
            stack.callback(stream.unmute)
            stack.enter_context(replaced(sys, name, stream))
        yield


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def own_generators_rewound(configs: Iterable[Options]) -> Iterator[None]:
    """Lets a task be opened twice alike, though its module keeps a generator, as GPQA's does."""
    with ExitStack() as stack:
        for function in (value for config in configs for value in config.values()):
            for value in getattr(function, "__globals__", {}).values():
                if type(value) is random.Random:
                    stack.callback(value.setstate, value.getstate())
        yield


@contextmanager
def _seeded_as_the_harness() -> Iterator[None]:
    """Some tasks shuffle their choices with a global generator, and every rank must agree."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _without_logs() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    levels[logging.root] = logging.root.level
    try:
        with replaced(logging.root, "handlers", list(logging.root.handlers)):  # for `basicConfig`
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class _MutedStream:
    """Drops what this thread writes. Other threads, and whoever keeps it for later, are heard."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._muted: int | None = threading.get_ident()

    def unmute(self) -> None:
        self._muted = None

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
