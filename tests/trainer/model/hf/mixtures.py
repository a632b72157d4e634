"""Tiny mixtures of experts, an engine for them, and their objective worked out row by row."""

from datetime import timedelta
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from heldout.checkpointing.index import local_blocks
from heldout.data.rows.batch import Batch, LocalBatch
from heldout.trainer.engine.adamw import AdamW
from heldout.trainer.engine.batch_plan import BatchPlan
from heldout.trainer.engine.config import OptimizerConfig
from heldout.trainer.engine.engine import Engine
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.engine.gate import Gate
from heldout.trainer.engine.loss import Kernels
from heldout.trainer.engine.optimizer import Optimizer
from heldout.trainer.engine.tally import count_shares
from heldout.trainer.model.hf.experts import expert_modules, prepare_experts
from heldout.trainer.model.hf.routers import Balancing
from heldout.trainer.parallel.blocks import Execution
from heldout.trainer.parallel.joining import join
from heldout.trainer.parallel.layout import Layout
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.plan import ParallelPlan
from heldout.trainer.parallel.sharding import ShardedModel, local_shard
from tests.runs import SIZES

WIDTH, TOP_K = 12, 2
_BALANCED = {"num_experts_per_tok": TOP_K, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": _BALANCED | {"num_local_experts": 4},
    "qwen3_moe": _BALANCED | {"num_experts": 8, "moe_intermediate_size": 8, "head_dim": 4},
    "gpt_oss": _BALANCED | {"num_local_experts": 4, "head_dim": 4},
    # It has a shared expert, and a width that grouped matmuls refuse.
    "qwen2_moe": _BALANCED
    | {"num_experts": 6, "moe_intermediate_size": 7, "shared_expert_intermediate_size": 8},
    # It has shared experts, a dense first layer and no balancing loss.
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 8}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
    | {"v_head_dim": 8},
}


def mixture(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    values = SIZES | {"pad_token_id": None} | FAMILIES.get(family, {}) | options
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **values)
    lm = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in lm.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return lm.train()


def rows(lengths=(12, 5, 9, 1, 7)):
    """One document to a row, with padding after it and a prompt that has no targets."""
    generator, positions = torch.Generator().manual_seed(1), torch.arange(WIDTH)
    inputs, targets = torch.randint(256, (2, len(lengths), WIDTH), generator=generator)
    lengths = torch.tensor(lengths)[:, None]
    real = positions < lengths
    targets = torch.where(real & (positions >= lengths // 3), targets, -100)
    return Batch(inputs, targets, positions.expand_as(inputs), torch.where(real, 0, -1))


def by_hand(lm, batch):
    """Runs each row alone. Returns the summed nats and router loss, the loads and the gradients."""
    lm.set_experts_implementation("eager")
    coefficient, logits = getattr(lm.config, "router_aux_loss_coef", 0), {}
    for name, module in lm.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            layer = name.split(".")[2]
            module.register_forward_hook(
                lambda m, args, _, layer=layer: logits.update(
                    {layer: F.linear(args[0].flatten(0, -2), m.weight, getattr(m, "bias", None))}
                )
            )
    nats, balancing, chosen = 0, torch.zeros(()), {}
    for inputs, targets, _, documents in zip(*batch.tensors, strict=True):
        inputs, targets = inputs[documents >= 0], targets[documents >= 0]
        nats = nats + F.cross_entropy(lm(inputs[None]).logits[0], targets, reduction="sum")
        for layer, scores in logits.items():
            experts = scores.shape[1]
            picked = F.one_hot(scores.topk(TOP_K).indices, experts).sum((0, 1))
            chosen[layer] = chosen.get(layer, 0) + picked
            loss = experts * (picked / len(inputs) * scores.softmax(1).mean(0)).sum()
            balancing = balancing + coefficient * loss / len(logits) * (targets >= 0).sum()
    (nats + balancing).backward()
    return {
        "nats": nats.item(),
        "router_loss": balancing.item(),
        "load": {layer: (n / n.sum()).tolist() for layer, n in chosen.items()},
        "gradients": {n: p.grad for n, p in lm.named_parameters() if p.requires_grad},
    }


class Balanced(nn.Module):
    """The least that a wrapper does for experts. Padding comes last, so it needs no mask."""

    def __init__(self, lm):
        super().__init__()
        prepare_experts(lm)
        self.lm, self.balancing = lm, Balancing.attach(lm, lm.model.layers)

    def forward(self, inputs, document_ids):
        if self.training:
            self.balancing.start()
        logits = self.lm(inputs, use_cache=False).logits
        return logits, self.balancing.finish(document_ids >= 0, None) if self.training else {}


def engine_for(lm, mesh, execution):
    new_stage = partial(ModelWithLoss, dtype=execution.dtype, kernels=Kernels())
    plan = ParallelPlan(experts=expert_modules)
    model = ShardedModel(Balanced(lm), plan, mesh, execution, new_stage)
    optimizer = Optimizer(model, {AdamW: list(model.parameters)}, OptimizerConfig())
    return Engine(model, optimizer, Gate(mesh.device), execution, WIDTH)


def joined():
    return join(timedelta(seconds=60))


def check_step(world, new_lm, axes=None, batch=None, size=2, tolerance=1e-5, **execution):
    """Checks this rank's shard of every gradient, and all that is logged, against `by_hand`."""
    batch, execution = batch or rows(), Execution(**execution)
    expected = by_hand(new_lm().to(execution.master_dtype), batch)
    mesh = Mesh(world, Layout(world.size, **(axes or {})))
    engine, replicas = engine_for(new_lm(), mesh, execution), mesh.layout.replicas
    plan = BatchPlan(len(batch), replicas, size * replicas)
    mine = LocalBatch(batch[mesh.replica :: replicas], plan.sizes(len(batch)))
    targets = int(batch.targets_per_row().sum())
    close = partial(torch.testing.assert_close, rtol=0, atol=tolerance)

    with engine.scoring():
        scored = engine.score(mine, plan)
    assert not any(m.aux or m.counts for m in scored)
    trained = engine.accumulate(mine, plan)
    leads = mesh.tp_rank == 0
    for micro_batches in (scored, trained):
        nats = sum(world.gather(sum(m.nats.sum().item() for m in micro_batches) * leads))
        close(nats / targets, expected["nats"] / targets)
    aux = engine.auxiliary([m.aux for m in trained], targets)
    close(aux.get("router_loss", 0.0), expected["router_loss"] / targets)
    counts = [m.counts for m in trained if leads]
    lengths = world.gather({name: len(n) for named in counts for name, n in named.items()})
    close(count_shares(counts, lengths, world), {"expert_load": expected["load"]})

    squares = 0.0
    for name, whole in expected["gradients"].items():
        gradient = engine.model.parameters[f"lm.{name}"].grad
        squares += whole.double().square().sum().item()
        if isinstance(gradient, DTensor):
            block = local_blocks({name: gradient})[name]
            whole = whole[
                tuple(slice(a, a + n) for a, n in zip(block.offsets, block.sizes, strict=True))
            ]
        if whole.numel() or local_shard(gradient).numel():
            close(
                local_shard(gradient) / targets, whole / targets, msg=lambda m, n=name: f"{n}: {m}"
            )
    close(engine.update(trained, 1, 0.0).item(), squares**0.5 / targets, atol=5 * tolerance)
    return engine
