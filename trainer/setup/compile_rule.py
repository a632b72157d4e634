"""Decides whether a run on a CPU is long enough to repay compiling it.

The decision rests on the work that is planned and never on a timing. Compiled code rounds
differently, so a timing would make a run's results depend on how busy its machine was.
"""

from dataclasses import dataclass

# The benchmark's Llama does this much in 83 steps, or 3.5 minutes on two cores. Compiling it takes
# 30 to 60 s and saves 15% to 25% of each step, so that is about where the two are equal.
FLOPS_THAT_REPAY = 3e13
# A smaller step is a toy's: it takes milliseconds, and its run's length is often just "for ever".
FLOPS_OF_SMALLEST_STEP = 1e9


@dataclass(frozen=True)
class PlannedWork:
    """A whole run's training, from step 0. Validation is left out, as it must not change a run."""

    flops_per_token: float
    tokens_per_step: int
    steps: int
    ranks: int

    @property
    def repays_compiling(self) -> bool:
        """Every rank compiles for itself, so it is one rank's share of the work that counts."""
        step = self.flops_per_token * self.tokens_per_step / self.ranks
        return step >= FLOPS_OF_SMALLEST_STEP and step * self.steps >= FLOPS_THAT_REPAY
