"""Defines each command's arguments and help. The commands do their work in `commands/`.

A command's module is imported only once its recipe has been accepted, because torch takes seconds
to import and neither `--help` nor a typing mistake should wait for that. A checkpoint that is named
is held meanwhile, or a live run could prune it in those seconds.
"""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError
from typer.core import TyperGroup

from ..checkpointing.folders import step_folder
from ..checkpointing.hold import Hold
from .errors import USER_ERRORS, LoneRankError, RunError, describe
from .parallel.launcher import end_with_torchrun
from .recipe.of_comparison import comparison_request
from .recipe.of_run import recipe_of_run, recipe_to_score, split_arguments
from .recipe.recipe import Recipe
from .tracking.following import require_run
from .tracking.output import guard_output, printable_lines
from .training.signals import announcing_fatal_signals

# torchrun kills every rank as soon as one exits, so after an error the other ranks wait this long
# for local rank 0 to print its message.
SECONDS_FOR_FIRST_RANK = 5

# typer exports no name for the class of all usage errors.
_UsageError: Any = typer.BadParameter.__base__


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Escapes the words that a usage error quotes, as typer prints them through its own rich."""
    try:
        yield
    except _UsageError as error:
        error.message = printable_lines(error.message)
        raise


class _Commands(TyperGroup):
    @_printable_usage_errors()
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args)

    @_printable_usage_errors()
    def invoke(self, ctx: Any) -> Any:
        return super().invoke(ctx)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Refuses an option that is given twice, where the last value would silently win."""
        name, command, rest = super().resolve_command(ctx, args)
        given = Counter(word.partition("=")[0] for word in takewhile(lambda w: w != "--", rest))
        for option in command.params if command else ():
            flag = option.opts[0]
            if flag.startswith("--") and given[flag] > 1 and not getattr(option, "is_flag", False):
                advice = "; to score two, use `heldout compare A B`" * (flag == "--checkpoint")
                raise RunError(f"{flag} takes one value, but is given {given[flag]}{advice}")
        return name, command, rest


app = typer.Typer(
    cls=_Commands,
    help="Train a language model while scoring many validation sets, separately and exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
RunDir = Annotated[Path, typer.Argument(help="A run's folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as optimizer.lr=1e-4."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON record per line.")]


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Start a run, or resume it from its run_dir."""
    loaded = Recipe.load(recipe, overrides or ())
    loaded.check_for_training()
    from .commands.train import train

    train(loaded)


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A step or run folder. By default run_dir's newest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint or a pretrained model. Changes no run."""
    path, overrides = split_arguments(arguments or ())
    recipe = Recipe.load(path, overrides) if path else recipe_of_run(checkpoint, overrides)
    with Hold(checkpoint or Path()):
        from .commands.evaluate import evaluate

        evaluate(recipe, checkpoint, as_json)


@app.command()
def score(
    run_dir: RunDir,
    overrides: Overrides = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Score each new checkpoint, until the run ends.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score a run's kept weights on the sets that they lack, and add the results to the run."""
    run_dir = run_dir.expanduser()
    require_run(run_dir, follow=follow)
    load_recipe = partial(recipe_to_score, run_dir, overrides or [])
    load_recipe()
    from .commands.score import score

    score(run_dir, load_recipe, follow, as_json)


@app.command()
def compare(
    a: Annotated[
        str, typer.Argument(metavar="A", help="A hub id, a model folder, a run or a checkpoint.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The model to compare with A.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE]...", help="The sets. By default, those of the runs."
        ),
    ] = None,
    page: Annotated[
        Path, typer.Option(help="Where to write the page with the documents that moved most.")
    ] = Path("comparison.html"),
    as_json: AsJson = False,
) -> None:
    """Say on which sets B is better than A, with paired differences. Changes no run."""
    request = comparison_request(a, b, arguments or [])
    with Hold(Path(a)), Hold(Path(b)):
        from .commands.compare import compare

        compare(request, page.expanduser(), as_json)


@app.command()
def check(
    recipe: RecipePath,
    overrides: Overrides = None,
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks to plan for.")] = 1,
    gpu_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Check that the run fits GPUs of this size, as in 80GB."),
    ] = None,
) -> None:
    """Show the layout, the batch plan, samples of the data, its cost and leaks. Needs no GPU."""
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
def cache(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE] [KEY=VALUE]...")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="FOLDER",
            help="The cache's folder. By default the recipe's, $HELDOUT_CACHE or ~/.cache/heldout.",
        ),
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the entries that are listed.")
    ] = False,
    unused_for: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="DAYS",
            help="Only entries that no command has opened for this many days.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the token cache holds, or clear it."""
    if unused_for is not None and math.isnan(unused_for):  # which passes any test of range
        raise RunError("--unused-for: give a number of days (got nan)")
    recipe = Recipe.load(*split_arguments(arguments)) if arguments else None
    from .commands.cache import cache

    cache(recipe, folder, clear, unused_for, as_json)


@app.command()
def tune(recipe: RecipePath, overrides: Overrides = None) -> None:
    """Time the micro-batches that fit, with and without activation checkpointing."""
    loaded = Recipe.load(recipe, overrides or ())
    from .commands.tune import tune

    tune(loaded)


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, or one checkpoint's.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    step: Annotated[int | None, typer.Option(help="Export this step, not the newest.")] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Export the step that keep_best kept.")
    ] = False,
    dtype: Annotated[
        Literal["float64", "float32", "bfloat16", "float16"] | None,
        typer.Option(help="The exported dtype. By default, that of the saved weights."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA adapter for PEFT, and do not merge it.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(help="Where the adapter's base is now, if it has moved.")
    ] = None,
) -> None:
    """Export a checkpoint as a Hugging Face model folder."""
    with Hold(run_dir if step is None else step_folder(run_dir / "checkpoints", step)):
        from .commands.export import export

        export(run_dir, out_dir, step, best, dtype, trust_remote_code, adapter, base)


@app.command()
def report(
    run_dirs: Annotated[
        list[Path], typer.Argument(help="Run folders. Several are compared with the first.")
    ],
) -> None:
    """Write report.html in the first run's folder."""
    from .commands.report import report

    report(run_dirs)


@app.command()
def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Say whether a run is alive, paused, finished or failed, and where it stands."""
    from .commands.status import status

    status(run_dir, as_json)


@app.command()
def sync(run_dir: RunDir, overrides: Overrides = None) -> None:
    """Replay metrics.jsonl into the recipe's dashboards."""
    from .commands.sync import sync

    sync(run_dir, overrides or [])


@app.command()
def demo(
    overrides: Overrides = None,
    folder: Annotated[
        Path, typer.Option(help="Where to write the demo's text, recipe and run.")
    ] = Path("runs/demo"),
) -> None:
    """Train a small model for a minute, on text that is already on this machine."""
    from .commands.demo import write_demo

    train(write_demo(folder), overrides)


def _bytes_of_card(size: str) -> int:
    """Parses a GPU's memory size into bytes. A bare number means GB, as cards are sold."""
    with suppress(ValidationError):
        unit = "" if size.strip()[-1:].isalpha() else "GB"
        # No card has less than a megabyte or more than a terabyte: the unit was mistaken.
        if 1e6 <= (capacity := TypeAdapter(ByteSize).validate_python(size + unit)) <= 1e12:
            return capacity
    raise RunError(f"--gpu-memory: give one card's memory, as in 80GB or 15360MiB (got {size!r})")


def main() -> None:
    stdout = guard_output()
    try:
        end_with_torchrun()
        try:
            with announcing_fatal_signals():
                app(prog_name="heldout")
        except SystemExit:  # typer ends every command with one
            stdout.raise_if_lost()
            raise
    except (*USER_ERRORS, OSError) as error:
        if int(os.environ.get("LOCAL_RANK", 0)) and not isinstance(error, LoneRankError):
            time.sleep(SECONDS_FOR_FIRST_RANK)
        print(f"error: {describe(error)}", file=sys.stderr, flush=True)
        sys.exit(1)
