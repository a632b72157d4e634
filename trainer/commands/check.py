"""`heldout check`: show what a recipe would do, without allocating the model's weights."""

import logging
from pathlib import Path

from rich.table import Table
from rich.text import Text
from torch import nn

from ...checkpointing.folders import committed
from ...data.leaks import find_leaks
from ..engine.search import policy_of
from ..errors import USER_ERRORS
from ..recipe.recipe import Recipe
from ..setup.compilation import describe_on_cpu
from ..setup.job import Job, UserParts
from ..setup.planning import plan_job
from ..tracking.console import Console, show_warnings
from ..training.dropout import declares_dropout, warn_of_dropout
from ..validation.evaluator import FixedSet
from .check_memory import show_memory
from .check_samples import show_samples
from .check_tasks import show_tasks, task_tokens, tasks_of

FORWARDS_PER_TRAINING_SAMPLE = 3  # one forward pass, and a backward pass that costs two

log = logging.getLogger(__name__)


def check(recipe: Recipe, world_size: int, gpu_bytes: int | None = None) -> None:
    console = Console()
    training = bool(recipe.data.train or recipe.training.has_length)
    training &= not recipe.validation.skip_train
    if training:
        recipe.check_for_training()
    with show_warnings(console):
        policy_of(recipe.training)
        job = plan_job(recipe, world_size, UserParts(), training=training, with_deferred=True)
        job.decisions(job.sets)
        _check_local_weights(job)
        model = job.model_spec.build()  # on the meta device
        if training and declares_dropout(model):
            warn_of_dropout()
        if training and recipe.run_dir and committed(recipe.run_dir / "checkpoints"):
            console.say(f"{recipe.run_dir} holds a run. This plan is for a new one, not a resume.")
        console.say(f"Layout: {job.layout.describe()}")
        console.say(f"Model: {_size(job, model)}")
        if job.train_plan:
            steps = job.recipe.training.train_iters
            console.say(f"Training: {steps:,} step(s); {job.train_plan.describe()}")
            optimizer = job.recipe.optimizer
            console.say(f"Optimizer: {optimizer.name}, lr {optimizer.lr:g}, {optimizer.schedule}")
            console.say(f"On a CPU: {describe_on_cpu(job)}")
        console.say(f"Validation: {job.eval_plan.describe()}")
        sources = {corpus.label: corpus for corpus in job.corpora.values()}
        corpora = sources | {entry.name: entry.rows.corpus for entry in job.file_sets}
        show_samples(corpora, recipe.data.seq_len, console)
        show_tasks(job.sets, console)
        console.table(_costs(job))
        _show_leaks(job, console)
        if gpu_bytes is not None:
            show_memory(job, model, gpu_bytes, console)


def _size(job: Job, model: nn.Module) -> str:
    parameters = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    size = f"{parameters:,} parameters"
    if trained < parameters:
        size += f", of which {trained:,} ({trained / parameters:.2%}) are trained"
    if job.model_spec.arch:
        flops = job.flops_per_token(parameters, parameters - trained)
        size += f", {flops:.3g} FLOPs per trained token"
    return size


def _check_local_weights(job: Job) -> None:
    """Warns if a new run could not load its weights from the local `from_pretrained` folder.

    This neither fails nor downloads anything, so a run can be planned before its weights arrive.
    """
    if (origin := job.recipe.model.from_pretrained) and Path(origin).expanduser().is_dir():
        try:
            job.model_spec.check_weights()
        except USER_ERRORS as error:
            log.warning("A new run would stop: %s", error)


def _costs(job: Job) -> Table:
    config, iters = job.recipe.validation, job.recipe.training.train_iters or 0
    # (name, documents, tokens, how the run uses it, cost in forward passes of one sample)
    rows: list[tuple[str, int, int, str, float]] = []
    if job.train_rows and job.train_plan:
        total = iters * job.train_plan.global_batch_size
        samples, epochs = job.train_rows.samples(total), job.train_rows.epochs(total)
        for name, corpus in job.corpora.items():
            use = f"trains for {float(f'{epochs[name]:.3g}'):,g} epochs"
            cost = FORWARDS_PER_TRAINING_SAMPLE * samples[name]
            rows.append((name, len(corpus), corpus.total_targets, use, cost))

    deferred = {id(config.declared[name]) for name in config.deferred}

    def rounds_of(entry: FixedSet, amount: str) -> tuple[int, str]:
        if job.train_plan and id(entry.options) in deferred:
            return 0, f"`heldout score` takes {amount} each time"
        rounds = entry.schedule.rounds(iters) if job.train_plan else 1
        return rounds, f"{rounds:,} round(s) of {amount}"

    for entry in job.file_sets:
        corpus, scored = entry.rows.corpus, entry.samples_per_round
        rounds, use = rounds_of(entry, f"{scored:,} of its {entry.size:,} samples")
        rows.append((entry.name, len(corpus), corpus.total_targets, use, rounds * scored))
    for task in tasks_of(job.sets):
        tokens = task_tokens(task.task)
        rounds, use = rounds_of(task, "all its questions")
        rows.append(
            (task.task_name, task.size, tokens, use, rounds * tokens / job.recipe.data.seq_len)
        )

    table, everything = Table("data", box=None), sum(row[-1] for row in rows)
    for heading in ("documents", "tokens", "compute"):
        table.add_column(heading, justify="right")
    table.add_column("use")
    for name, documents, tokens, use, share in rows:
        table.add_row(Text(name), f"{documents:,}", f"{tokens:,}", f"{share / everything:.2%}", use)
    return table


def _show_leaks(job: Job, console: Console) -> None:
    if not job.corpora:
        return
    clean = True
    sets = {str(index): entry.rows.corpus for index, entry in enumerate(job.file_sets)}
    leaks = find_leaks(list(job.corpora.values()), sets)
    for entry, documents in zip(job.file_sets, leaks.values(), strict=True):
        if len(documents):
            clean, corpus = False, entry.rows.corpus
            places = ", ".join(map(corpus.place, documents[:3]))
            console.say(
                f"Leak: {len(documents):,} of the {len(corpus):,} documents of {entry.name} are "
                f"also in the training data, such as {places}",
                "yellow",
            )
    if clean:
        console.say("No validation document occurs in the training data.")
