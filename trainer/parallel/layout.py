"""Divides a job's ranks among TP, PP and DP, and checks that the model can be divided that way."""

from dataclasses import dataclass

from ..errors import RunError
from .config import ParallelismConfig


@dataclass(frozen=True)
class Divisibility:
    """A model's limits on TP and PP. A field that is None sets no limit."""

    kv_heads: int | None = None
    layers: int | None = None
    no_tp_reason: str | None = None
    no_pp_reason: str | None = None


@dataclass(frozen=True)
class Layout:
    """How a job's ranks are divided among tensor, pipeline and data parallelism.

    Ranks are numbered with TP innermost, so that a TP group stays on one node, and PP outermost.
    """

    world_size: int = 1
    tp: int = 1
    pp: int = 1
    dp_replicate: int = 1
    virtual_stages: int = 1

    @property
    def replicas(self) -> int:
        return self.world_size // (self.tp * self.pp)

    @property
    def dp_shard(self) -> int:
        return self.replicas // self.dp_replicate

    @property
    def stages(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def interleaved(self) -> bool:
        return self.virtual_stages > 1

    def stages_on(self, pipeline_rank: int) -> range:
        return range(pipeline_rank, self.stages, self.pp)

    def describe(self) -> str:
        virtual = f" ({self.virtual_stages} virtual stages each)" if self.interleaved else ""
        return (
            f"{self.world_size} rank(s): tp {self.tp} × pp {self.pp}{virtual} × "
            f"dp_replicate {self.dp_replicate} × FSDP {self.dp_shard}"
        )

    def problem(self, model: Divisibility) -> str | None:
        """Returns why this layout cannot run the model, or None if it can."""
        if self.tp > 1 and model.no_tp_reason:
            return f"tp {self.tp} is not possible: {model.no_tp_reason}"
        if self.pp > 1 and model.no_pp_reason:
            return f"pp {self.pp} is not possible: {model.no_pp_reason}"
        if self.world_size % (self.tp * self.pp * self.dp_replicate):
            return (
                f"tp {self.tp} × pp {self.pp} × dp_replicate {self.dp_replicate} does not divide "
                f"the job's {self.world_size} rank(s), which torchrun's --nproc-per-node sets "
                "(for `heldout check`, --world-size)"
            )
        if model.kv_heads and model.kv_heads % self.tp:
            return f"tp {self.tp} does not divide the model's {model.kv_heads} KV heads"
        if model.layers and self.stages > model.layers:
            return f"{self.stages} pipeline stages are more than the model's {model.layers} layers"
        return None


def possible_layouts(world_size: int, model: Divisibility) -> list[Layout]:
    """Returns a layout for each TP and PP size that can work, sorted by PP and then by TP."""
    divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
    options = [Layout(world_size, tp, pp) for pp in divisors for tp in divisors]
    return [layout for layout in options if not layout.problem(model)]


def choose_layout(config: ParallelismConfig, world_size: int, model: Divisibility) -> Layout:
    layout = Layout(world_size, config.tp, config.pp, config.dp_replicate, config.virtual_stages)
    if problem := layout.problem(model):
        working = [f"{{tp: {o.tp}, pp: {o.pp}}}" for o in possible_layouts(world_size, model)]
        raise RunError(f"parallelism: {problem}. These would work: {', '.join(working[:12])}")
    return layout
