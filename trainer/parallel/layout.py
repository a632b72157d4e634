"""Divides a job's ranks among the axes, and checks that the model can be divided that way."""

from dataclasses import dataclass

from ..errors import RunError
from .config import ParallelismConfig

_LARGEST_SUGGESTION = 4096  # of one axis


@dataclass(frozen=True)
class Divisibility:
    """A model's limits on each axis. A field that is None sets no limit."""

    kv_heads: int | None = None
    layers: int | None = None
    no_tp_reason: str | None = None
    no_pp_reason: str | None = None
    no_cp_reason: str | None = None
    no_ep_reason: str | None = "the model has no experts"
    experts: int | None = None  # in each layer that has any
    split_widths: tuple[int, ...] = ()  # of the layers that TP must divide evenly


@dataclass(frozen=True)
class Layout:
    """How a job's ranks are divided among tensor, context, data, expert and pipeline parallelism.

    Ranks are numbered with TP innermost, so that a TP group stays on one node, then CP, and PP
    outermost. EP takes no ranks of its own: it regroups those that shard the weights.
    """

    world_size: int = 1
    tp: int = 1
    pp: int = 1
    dp_replicate: int = 1
    virtual_stages: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def replicas(self) -> int:
        """Into how many parts the batch is split."""
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def dp_shard(self) -> int:
        """Over how many ranks FSDP shards a weight. CP ranks are among them."""
        return self.replicas * self.cp // self.dp_replicate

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
        within = " and ".join(f"{a} {n}" for a, n in (("cp", self.cp), ("ep", self.ep)) if n > 1)
        return (
            f"{self.world_size} rank(s): tp {self.tp} × pp {self.pp}{virtual} × "
            f"dp_replicate {self.dp_replicate} × FSDP {self.dp_shard}"
        ) + (within and f", with {within} among the FSDP ranks")

    def problem(self, model: Divisibility) -> str | None:
        """Returns why this layout cannot run the model, or None if it can."""
        for axis, size, reason in (
            ("tp", self.tp, model.no_tp_reason),
            ("pp", self.pp, model.no_pp_reason),
            ("cp", self.cp, model.no_cp_reason),
            ("ep", self.ep, model.no_ep_reason),
        ):
            if size > 1 and reason:
                return f"{axis} {size} is not possible: {reason}"
        if self.world_size % (self.tp * self.cp * self.pp * self.dp_replicate):
            cp = f" × cp {self.cp}" if self.cp > 1 else ""
            return (
                f"tp {self.tp}{cp} × pp {self.pp} × dp_replicate {self.dp_replicate} does not "
                f"divide the job's {self.world_size} rank(s), which torchrun's --nproc-per-node "
                "sets (for `heldout check`, --world-size)"
            )
        if model.kv_heads and model.kv_heads % self.tp:
            return f"tp {self.tp} does not divide the model's {model.kv_heads} KV heads"
        if uneven := [width for width in model.split_widths if width % self.tp]:
            return f"tp {self.tp} does not divide the model's layers of width {uneven[0]}"
        if model.experts and model.experts % self.ep:
            return f"ep {self.ep} does not divide the model's {model.experts} experts"
        if self.dp_shard % self.ep:
            return (
                f"ep {self.ep} does not divide the {self.dp_shard} rank(s) that are left of the "
                f"job's {self.world_size} after tp, pp and dp_replicate"
            )
        if model.layers and self.stages > model.layers:
            return f"{self.stages} pipeline stages are more than the model's {model.layers} layers"
        return None


def possible_layouts(world_size: int, model: Divisibility) -> list[Layout]:
    """Returns a layout for each TP and PP size that can work, sorted by PP and then by TP."""
    divisors = [n for n in range(1, _LARGEST_SUGGESTION + 1) if world_size % n == 0]
    options = [Layout(world_size, tp, pp) for pp in divisors for tp in divisors]
    return [layout for layout in options if not layout.problem(model)]


def choose_layout(config: ParallelismConfig, world_size: int, model: Divisibility) -> Layout:
    sizes = config.model_dump(include={"tp", "pp", "cp", "ep", "dp_replicate", "virtual_stages"})
    layout = Layout(world_size, **sizes)
    if problem := layout.problem(model):
        working = [f"{{tp: {o.tp}, pp: {o.pp}}}" for o in possible_layouts(world_size, model)]
        working[:0] = [
            f"{{{axis}: {size}}}"
            for axis in ("cp", "ep")
            for size in range(2, min(world_size, _LARGEST_SUGGESTION) + 1)
            if sizes[axis] > 1 and not Layout(world_size, **{axis: size}).problem(model)
        ]
        raise RunError(f"parallelism: {problem}. These would work: {', '.join(working[:12])}")
    return layout
