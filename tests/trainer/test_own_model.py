"""A user's own module, against a training loop in plain PyTorch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from heldout.trainer import ParallelPlan, Projection, Recipe, RunError, Trainer
from heldout.trainer.commands.export import export
from heldout.trainer.parallel.plan import repeated_blocks
from tests.ranks import run_ranks
from tests.runs import changed, records, tensors, write_texts

WIDTH, STEPS = 6, 3
TOKENS = torch.randint(11, (4 * STEPS + 5, 8), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:].masked_fill(TOKENS[:, 1:] < 3, -100)
HELD_OUT = slice(4 * STEPS, None)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x.cumsum(1)).tanh())


class Model(nn.Module):
    """Tied, with a buffer, and with auxiliary losses from both of its blocks."""

    def __init__(self, projection=False):
        super().__init__()
        blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.body = nn.ModuleDict({"embedding": nn.Embedding(11, WIDTH), "blocks": blocks})
        self.head = nn.Linear(WIDTH, 11, bias=False)
        self.head.weight = self.body.embedding.weight
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)
        self.projection = projection

    def forward(self, x):
        x = self.body.embedding(x) if "embedding" in self.body else x
        aux = {}
        for name, block in self.body.blocks.items():
            x = block(x)
            aux[f"size {name}"] = 0.1 * x.square().mean(-1)
            aux["shared"] = aux.get("shared", 0) + 0.2 * x[..., 0]
        if self.head is None:
            return x, aux
        aux["scalar"] = x.new_tensor(0.25) if self.projection else self.penalty()
        x = x * self.scale
        return Projection(x, self.head.weight) if self.projection else self.head(x), aux

    def penalty(self):
        return self.head.weight.square().mean()


def keep_stage(model, stage, stages):
    del model.body.blocks[str(1 - stage)]
    if stage:
        del model.body["embedding"]
    else:
        model.head = None


def styles(model):
    return {"body.blocks.*.up": ColwiseParallel(), "body.blocks.*.down": RowwiseParallel()}


def initialize(name, like):
    return torch.tensor(0.5) if name == "scale" else 0.3 * torch.randn(like.shape)


PLAN = ParallelPlan(tensor=styles, keep_stage=keep_stage, hidden_size=WIDTH, initialize=initialize)


def recipe(folder, **changes):
    values = {
        "run_dir": str(folder / "run"),
        "data": {"seq_len": 8},
        "training": {"train_iters": STEPS, "global_batch_size": 4, "precision": "float64"},
        "optimizer": {"lr": 0.01, "schedule": "constant", "weight_decay": 0, "grad_clip": 0},
        "validation": {"eval_at_step_zero": True},
        "logging": {"tensorboard": False},
    }
    return changed(values, **changes)


def trainer(values, model, plan=PLAN):
    def loader(rows):
        def provider(context):
            mine = slice(context.replica, None, context.replicas)
            return [(INPUTS[rows][mine], TARGETS[rows][mine])]

        return provider

    return Trainer(
        Recipe.model_validate(values),
        model=model,
        plan=plan,
        train_loader=loader(slice(4 * STEPS)),
        validation_loaders=loader(HELD_OUT),
    )


def plain_losses(model, rows):
    output, aux = model(INPUTS[rows])
    logits = output.hidden @ output.weight.T if model.projection else output
    present = TARGETS[rows] != -100
    means = {name: value.expand_as(present)[present].mean() for name, value in aux.items()}
    return {"loss": F.cross_entropy(logits.flatten(0, 1), TARGETS[rows].flatten()), **means}


def assert_matches_plain_pytorch(values, model):
    def same(record, losses):
        expected = {name: loss.item() for name, loss in losses.items()}
        assert {"loss": record["loss"], **record["aux"]} == pytest.approx(expected, abs=1e-10)

    optimizer = torch.optim.Adam(model.double().parameters(), 0.01, (0.9, 0.95))
    before, after = records(values, "validation")
    same(before, plain_losses(model, HELD_OUT))
    for step, record in zip(range(STEPS), records(values, "train"), strict=True):
        same(record, losses := plain_losses(model, slice(4 * step, 4 * step + 4)))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
        assert record["grad_norm"] == pytest.approx(norm, abs=1e-10)
        optimizer.step()
    same(after, plain_losses(model, HELD_OUT))
    expected = {f"model.{name}": p.detach() for name, p in model.named_parameters()}
    torch.testing.assert_close(tensors(values), expected, rtol=0, atol=1e-10)


def seeded_model(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options)


@pytest.mark.parametrize("projection", [False, True])
def test_one_process_trains_the_given_object_as_a_plain_loop_would(tmp_path, projection):
    values = recipe(tmp_path, training={"micro_batch_size": 3, "activation_checkpointing": True})
    model = seeded_model(projection=projection)
    plain = copy.deepcopy(model)
    trainer(values, model, plan=None).train()
    assert_matches_plain_pytorch(values, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-10)


def test_a_model_trained_with_recomputation_can_still_be_copied_and_pickled(tmp_path):
    model = seeded_model()
    trainer(recipe(tmp_path, training={"activation_checkpointing": True}), model).train()
    expected, copies = model(INPUTS)[0], [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model.body.blocks["0"].up.weight)
    for other in copies:
        assert other(INPUTS)[0].equal(expected)


def train_from_each_ranks_own_seed(values):
    trainer(values, seeded_model(torch.distributed.get_rank())).train()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"dp_replicate": 2}, {"tp": 2}, {"pp": 2}], ids=str)
def test_every_layout_trains_the_first_ranks_model_as_a_plain_loop_would(tmp_path, layout):
    values = recipe(tmp_path, parallelism=layout)
    run_ranks(2, train_from_each_ranks_own_seed, values)
    assert_matches_plain_pytorch(values, seeded_model())


def train_with_a_divided_vocabulary(values):
    def tensor(model):
        embedding = RowwiseParallel(input_layouts=Replicate())
        return styles(model) | {"body.embedding": embedding, "head": ColwiseParallel()}

    trainer(values, seeded_model(projection=True), ParallelPlan(tensor=tensor)).train()


@pytest.mark.slow
def test_a_projection_may_divide_its_vocabulary_without_sequence_parallelism(tmp_path):
    values = recipe(tmp_path, parallelism={"tp": 2})
    run_ranks(2, train_with_a_divided_vocabulary, values)
    assert_matches_plain_pytorch(values, seeded_model(projection=True))


def test_a_model_is_given_what_it_names_and_then_gets_packed_rows(tmp_path):
    seen = []

    class Asks(nn.Embedding):
        def forward(self, x, positions, document_ids, offsets):
            seen.append([t.tolist() for t in (positions, document_ids, offsets)])
            return super().forward(x)

    sets = [write_texts(tmp_path / "set.jsonl", ["abc", "d"])]
    values = recipe(tmp_path, data={"tokenizer": "bytes"}, validation={"sets": sets})
    Trainer(Recipe.model_validate(values), model=Asks(258, 258)).evaluate()
    assert seen[-1] == [[[0, 1, 2, 3, 0, 1, 0, 1]], [[0, 0, 0, 0, 1, 1, -1, -1]], [0, 4, 6, 8]]


def train_on_meta(*runs):
    for values in runs:
        with torch.device("meta"):
            model = Model()
        trainer(values, model).train()


@pytest.mark.slow
def test_a_model_on_the_meta_device_starts_alike_on_any_layout_and_resumes(tmp_path):
    alone = recipe(tmp_path / "alone")
    train_on_meta(alone)
    start = {k.removeprefix("model."): t for k, t in tensors(alone, step=0).items()}
    assert not start["body.blocks.0.up.weight"].equal(start["body.blocks.1.up.weight"])
    divided = recipe(tmp_path, parallelism={"tp": 2, "pp": 2}, training={"exit_interval": 2})
    run_ranks(4, train_on_meta, divided, divided)
    for values in (alone, divided):
        model = Model().double()
        model.load_state_dict(start | {"head.weight": start["body.embedding.weight"]})
        assert_matches_plain_pytorch(values, model)


def test_an_own_model_is_exported_under_its_own_names(tmp_path):
    values, model = recipe(tmp_path), seeded_model()
    trainer(values, model).train()
    export(tmp_path / "run", tmp_path / "out", None, False, None, False)
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "plan", "changes", "message"),
    [
        ("meta", None, {}, "needs a ParallelPlan with `initialize`"),
        ("meta", ParallelPlan(initialize=lambda name, like: like), {}, "a real tensor of"),
        ("cpu", None, {"parallelism": {"tp": 2}}, "ParallelPlan with `tensor`"),
        ("cpu", None, {"parallelism": {"pp": 2}}, "ParallelPlan with `keep_stage`"),
        ("cpu", None, {"model": {"hidden_size": 8}}, "keep one"),
    ],
)
def test_a_model_that_lacks_what_the_run_needs_is_refused(tmp_path, device, plan, changes, message):
    with torch.device(device):
        model = Model()
    with pytest.raises(RunError, match=message):
        trainer(recipe(tmp_path, **changes), model, plan).train()


def test_blocks_are_found_in_nested_containers_and_never_share_a_weight():
    model = Model()
    assert repeated_blocks(model) == list(model.body.blocks.values())
    a, b, c, d = (Block() for _ in range(4))
    pairs = nn.Sequential(nn.ModuleList([nn.ModuleList([a, b]), nn.ModuleList([c, d])]), Block())
    assert repeated_blocks(pairs) == [a, b, c, d]
    d.up.weight = a.up.weight
    assert repeated_blocks(pairs) == [b, c]
    assert repeated_blocks(nn.Sequential(a, b)) == [a, b]
