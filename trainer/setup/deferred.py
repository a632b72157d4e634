"""Says, as training starts, which sets are deferred and what scoring them later will need."""

import logging

from ...data.errors import DataError
from ...data.reading.files import find_files
from ...data.reading.hub_datasets import is_hub_path
from ..recipe.recipe import Recipe
from .job import UserParts

log = logging.getLogger(__name__)


def announce_deferred(recipe: Recipe, user: UserParts) -> None:
    validation, checkpoint = recipe.validation, recipe.checkpoint
    log.info("Left to `heldout score`: %s", ", ".join(validation.deferred))
    for name in validation.deferred:
        source = validation.sets.get(name) or validation.tasks[name].files()
        label = validation.key_of(name)
        try:
            if source and not any(map(is_hub_path, source.path)):  # those would be downloaded
                find_files(source, label)
        except DataError as error:  # its files may be on the scorer's machine alone
            log.warning("%s: %s. Training goes on, but `heldout score` will need it", label, error)
    if validation.eval_at_step_zero and not checkpoint.keep_every:
        advice = "set checkpoint.keep_every, which keeps step 0"
        if user.model is not None:
            log.warning("A deferred set's baseline needs your module's first weights; %s", advice)
        elif checkpoint.finetune_from:
            log.warning(
                "A deferred set's baseline needs the checkpoint that this run starts from; keep "
                "that until the set is scored, or %s",
                advice,
            )
