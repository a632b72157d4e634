"""The commands. Each imports torch only once its recipe has been accepted."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from .errors import USER_ERRORS, LoneRankError, RunError
from .recipe.recipe import Recipe

# torchrun ends every rank as soon as one exits, so the others leave rank 0 time to speak.
SECONDS_FOR_FIRST_RANK = 5

app = typer.Typer(
    help="Train a language model while scoring many validation sets, separately and exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
RunDir = Annotated[Path, typer.Argument(help="A run's folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as optimizer.lr=1e-4.")
]


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Start a run, or resume it from its run_dir."""
    loaded = Recipe.load(recipe, overrides or ())
    loaded.check_for_training()
    from .api import Trainer
    from .devices.cpu import keep_freed_memory

    keep_freed_memory()
    Trainer(loaded).train()


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A step or run folder. By default run_dir's newest.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One record a line on stdout.")] = False,
) -> None:
    """Score a checkpoint or a pretrained model. Changes no run."""
    overrides = list(arguments or ())
    has_recipe = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    if has_recipe:
        recipe = Recipe.load(overrides[0], overrides[1:])
    else:
        recipe = _recipe_of_run(checkpoint, overrides)
    from .devices.cpu import keep_freed_memory
    from .setup.evaluate import default_checkpoint, evaluate
    from .setup.job import UserParts

    keep_freed_memory()
    checkpoint = checkpoint or default_checkpoint(recipe)
    if checkpoint is None and recipe.model.from_pretrained is None:
        raise RunError(
            "there are no weights to score: give model.from_pretrained, --checkpoint, "
            "or a run_dir that has a checkpoint"
        )
    with _stdout_to_stderr() if as_json else nullcontext():
        records = evaluate(recipe, UserParts(), checkpoint, stderr=as_json)
    if as_json and _rank("RANK") == 0:
        for record in records:
            print(json.dumps(record))


@app.command()
def check(
    recipe: RecipePath,
    overrides: Overrides = None,
    world_size: Annotated[int, typer.Option(min=1, help="The job's ranks.")] = 1,
    gpu_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Estimate each rank's memory on such cards, as in 80GB."),
    ] = None,
) -> None:
    """Show the layout, the batch plan, each set's size and cost, and leaks. Needs no GPU."""
    loaded = Recipe.load(recipe, overrides or ())
    capacity = None if gpu_memory is None else _bytes_of_card(gpu_memory)
    from .commands.check import check

    check(loaded, world_size, capacity)


@app.command()
def prepare(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Fill the token cache ahead of the job."""
    loaded = Recipe.load(recipe, overrides or ())
    from .commands.prepare import prepare

    prepare(loaded)


@app.command()
def tune(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Time the micro-batches that fit, with and without activation checkpointing."""
    loaded = Recipe.load(recipe, overrides or ())
    from .commands.tune import tune
    from .devices.cpu import keep_freed_memory

    keep_freed_memory()
    tune(loaded)


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, or one checkpoint's.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    step: Annotated[int | None, typer.Option(help="This checkpoint, not the newest.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The one that keep_best kept.")] = False,
    dtype: Annotated[
        Literal["float64", "float32", "bfloat16", "float16"] | None,
        typer.Option(help="By default the master weights' own."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
) -> None:
    """Write a Hugging Face folder."""
    from .commands.export import export

    export(run_dir, out_dir, step, best, dtype, trust_remote_code)


@app.command()
def report(run_dirs: Annotated[list[Path], typer.Argument(help="Several are compared.")]) -> None:
    """Write report.html in the first run's folder."""
    from .report.page import write_report

    print(write_report(run_dirs))


@app.command()
def sync(run_dir: RunDir, overrides: Overrides = None) -> None:
    """Replay metrics.jsonl into the recipe's dashboards."""
    if ignored := [o for o in overrides or () if not o.startswith("logging")]:
        raise RunError(f"{ignored[0]}: sync takes only logging overrides")
    recipe = Recipe.load(run_dir / "recipe.yaml", overrides or ())
    from ..checkpointing.lock import lock_run
    from .tracking.log import sync

    with lock_run(run_dir):
        sync(run_dir, recipe.logging, recipe.resolved())
    print(f"Up to date: {', '.join(recipe.logging.dashboards) or 'the recipe has no dashboard'}")


@app.command()
def demo(
    overrides: Overrides = None,
    folder: Annotated[Path, typer.Option(help="For its text, recipe and run.")] = Path("runs/demo"),
) -> None:
    """Train a small model for a minute, on text that is already on this machine."""
    from .commands.demo import write_demo

    train(write_demo(folder), overrides)


def _bytes_of_card(size: str) -> int:
    """A bare number is GB, as cards are sold."""
    with suppress(ValidationError):
        unit = "" if size.strip()[-1:].isalpha() else "GB"
        # No card has less than a megabyte or more than a terabyte: the unit was mistaken.
        if 1e6 <= (capacity := TypeAdapter(ByteSize).validate_python(size + unit)) <= 1e12:
            return capacity
    raise RunError(f"--gpu-memory: give one card's memory, as in 80GB or 15360MiB (got {size!r})")


def _recipe_of_run(checkpoint: Path | None, overrides: list[str]) -> Recipe:
    """With no RECIPE, the named run's own is the base. It may be a stranger's, so runs no code."""
    named = [Path(o.partition("=")[2]) for o in overrides if o.startswith("run_dir=")]
    if not (folder := checkpoint or next(reversed(named), None)):
        if not overrides:
            raise RunError("give a RECIPE, --checkpoint, or model.from_pretrained=... with sets")
        return Recipe.load(None, overrides)
    folder = folder.expanduser()
    if not (folder / "recipe.yaml").is_file():
        if checkpoint:
            raise RunError(
                f"--checkpoint: {checkpoint} is not a run's folder or one of its checkpoints; "
                "for a Hugging Face folder use model.from_pretrained"
            )
        return Recipe.load(None, overrides)
    safe = ["model.trust_remote_code=false", "training.backoff_policy=null"]
    return Recipe.load(folder / "recipe.yaml", [*safe, *_on_any_layout(folder), *overrides])


def _on_any_layout(folder: Path) -> list[str]:
    """Overrides that drop the run's layout but keep its global batch, which sizes the windows."""
    overrides = [
        "parallelism={}",
        "training.gradient_accumulation_steps=null",
        "training.per_device_batch_size=null",
        "validation.eval_per_device_batch_size=null",
    ]
    if saved := sorted([*folder.glob("run.json"), *folder.glob("checkpoints/step-*/run.json")]):
        with suppress(ValueError):  # opening the checkpoint reports the damage
            size = json.loads(saved[-1].read_bytes())["global_batch_size"]
            overrides.append(f"training.global_batch_size={json.dumps(size)}")
    return overrides


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the descriptor too, because gloo and NCCL print from C++."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _rank(variable: str) -> int:
    return int(os.environ.get(variable, 0))


def main() -> None:
    try:
        app(prog_name="heldout")
    except (*USER_ERRORS, OSError) as error:
        if _rank("LOCAL_RANK") and not isinstance(error, LoneRankError):
            time.sleep(SECONDS_FOR_FIRST_RANK)
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(1)
