"""Connects the ranks and opens the console. Every multi-rank command begins with this."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

from ..parallel.joining import join
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..tracking.console import Console, show_warnings

_NEVER = 5e7  # minutes, or 95 years; torch's deadlines are 64-bit nanoseconds, which wrap at 292


@dataclass(frozen=True)
class Session:
    world: World
    console: Console
    started: float  # time.monotonic() when the job began


def connect(recipe: Recipe, stack: ExitStack, *, stderr: bool = False) -> Session:
    """Joins the other ranks, and opens a console that prints only on rank 0."""
    started = time.monotonic()
    timeout = timedelta(minutes=min(recipe.parallelism.distributed_timeout_minutes, _NEVER))
    world = stack.enter_context(join(timeout))
    console = Console(enabled=world.rank == 0, stderr=stderr)
    stack.callback(console.close)
    stack.enter_context(show_warnings(console))
    return Session(world, console, started)
