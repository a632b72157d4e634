"""What any command that runs on several ranks begins with."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

from ..parallel.joining import join
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..tracking.console import Console, show_warnings


@dataclass(frozen=True)
class Session:
    world: World
    console: Console
    started: float


def connect(recipe: Recipe, stack: ExitStack, *, stderr: bool = False) -> Session:
    """Joins the other ranks, and gives the console to the first."""
    started = time.monotonic()
    timeout = timedelta(minutes=recipe.parallelism.distributed_timeout_minutes)
    world = stack.enter_context(join(timeout))
    console = Console(enabled=world.rank == 0, stderr=stderr)
    stack.callback(console.close)
    stack.enter_context(show_warnings(console))
    return Session(world, console, started)
