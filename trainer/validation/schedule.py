"""Decides at which steps a set is scored, and which of its rows each round scores."""

from dataclasses import dataclass, replace

from .config import RuleOptions, SetOptions, ValidationConfig


@dataclass(frozen=True)
class Schedule:
    """When one validation set is scored, and how much of it is scored in each round."""

    interval: int | None = None
    start: int = 0
    baseline: bool = False  # whether the set is scored at step 0
    limit: int | None = None  # samples in a round; None is the whole set
    rolling: bool = False  # whether a round starts at the row where the previous one ended

    @classmethod
    def of(
        cls, config: ValidationConfig, options: SetOptions, global_batch_size: int
    ) -> "Schedule":
        iters = config.iters_of(options)
        return replace(
            cls.of_whole_set(config, options),
            limit=iters and iters * global_batch_size,
            rolling=bool(iters) and (options.eval_window or config.eval_window) != "fixed",
        )

    @classmethod
    def of_whole_set(cls, config: ValidationConfig, options: RuleOptions) -> "Schedule":
        interval = options.eval_interval or config.eval_interval
        return cls(interval, config.start_eval_at_iter, config.eval_at_step_zero)

    def due(self, step: int, last_step: bool) -> bool:
        if step == 0:
            return self.baseline
        return last_step or bool(self.interval and step >= self.start and step % self.interval == 0)

    def rounds(self, train_iters: int) -> int:
        """Counts the set's rounds in a whole run, including the baseline and the last round."""
        if self.interval is None:
            return self.baseline + 1
        first = max(self.interval, self.start + -self.start % self.interval)  # start, rounded up
        return self.baseline + len(range(first, train_iters, self.interval)) + 1

    def counter_before(self, step: int, rows: int) -> int:
        """Returns the samples that the rounds before `step` score, in a run that misses none."""
        return self.samples(rows) * (self.rounds(step) - 1) if step else 0

    def samples(self, rows: int) -> int:
        return min(rows, self.limit or rows)

    def window(self, counter: int, rows: int) -> list[int]:
        """Returns the row indices to score, for a set that has had `counter` samples scored."""
        first = counter if self.rolling else 0
        return [(first + offset) % rows for offset in range(self.samples(rows))]
