"""Settles what `training.compile: auto` means for a job.

A GPU compiles every job if it can. On a CPU, the run's first start chooses by `compile_rule.py`,
and the choice is stored in its checkpoints. Resumes, branches and jobs that score the run follow
it, because compiled code rounds differently.
"""

import logging
from dataclasses import replace

from ..devices.cpu import Cpu
from ..devices.cpu_compiler import why_compiling_fails
from ..parallel.world import World
from .job import Job

_INSTALL = "It needs a C++ compiler (g++, or the one that CXX names) and Python's headers"

log = logging.getLogger(__name__)


def settle_compilation(job: Job, world: World) -> Job:
    """Returns `job` with the choice made, and says why. Every rank must call this."""
    device, is_auto = world.device, job.recipe.training.compile == "auto"
    kept = job.precedent.compiles_on(device.kind)
    with world.together("trying the compiler"):
        repays = job.repays_compiling(device.defaults)
        wanted = (
            is_auto and device.defaults.compile_long_runs and (repays if kept is None else kept)
        )
        problem = why_compiling_fails() if wanted else None
    everyone = world.gather((wanted, problem))
    compiles = all(wants and not fails for wants, fails in everyone)
    job = replace(job, compiles=compiles)

    if failures := [(rank, fails) for rank, (_, fails) in enumerate(everyone) if fails]:
        _warn_of_failure(*failures[0], world.size, began_compiled=bool(kept))
    elif compiles and job.train_plan:
        log.info("The model is compiled, as training.compile is auto, so the first step is slow")
    elif repays and kept is False and not job.precedent.predates_choice_of_compiling:
        log.info(
            "This run began uncompiled, and stays so. It is long enough for training.compile: true "
            "to be faster, which needs a C++ compiler and changes only the rounding"
        )
    if not (is_auto and job.train_plan and kept is None):
        return job
    choice = job.execution(device.defaults).compile
    if others := job.precedent.compiles:
        log.info(
            "This run comes from a %s, so training.compile: auto is chosen anew. On a %s it is %s",
            *(next(iter(others)), device.kind, "on" if choice else "off"),
        )
    return replace(job, precedent=job.precedent.with_compiling(device.kind, choice))


def describe_on_cpu(job: Job) -> str:
    """Says whether a CPU would compile the job's training. The compiler is not tried."""
    compiles, kept = job.recipe.training.compile is True, job.precedent.compiles_on(Cpu.kind)
    if job.recipe.training.compile == "auto":
        compiles = job.repays_compiling(Cpu.defaults) if kept is None else kept
    return "compiled, which needs a C++ compiler" if compiles else "not compiled"


def _warn_of_failure(rank: int, problem: str, ranks: int, *, began_compiled: bool) -> None:
    fails = f"torch.compile fails {f'on rank {rank}' if ranks > 1 else 'here'} ({problem})"
    if began_compiled:
        text = f"This run is compiled, but {fails}, so this job is slower and rounds differently"
    else:
        text = f"This run is long enough to repay compiling, but {fails}, so it stays uncompiled"
    log.warning("%s. %s", text, _INSTALL)
