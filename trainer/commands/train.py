"""`heldout train`: start a run, or resume it."""

from ..api import Trainer
from ..devices.cpu import keep_freed_memory
from ..recipe.recipe import Recipe


def train(recipe: Recipe) -> None:
    keep_freed_memory()
    Trainer(recipe).train()
