"""What ranks send each other: how often, how much, and over which groups."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from heldout.trainer.parallel.exchange import Exchange
from heldout.trainer.setup import parts
from heldout.trainer.training.step import Stepper
from heldout.trainer.validation.rounds import Validator
from tests.collectives import Collectives
from tests.ranks import run_ranks
from tests.runs import texts, tiny, train, write_texts
from tests.trainer.test_own_loaders import recipe, rows, trainer

pytestmark = pytest.mark.slow


def _host_exchanges_in_each_step(values, own_loader):
    step, marks, hosts = Stepper.step, [], set()

    def marked(stepper, state):
        marks.append(len(seen.calls))
        hosts.update([stepper.engine.mesh.world.host, stepper.engine.mesh.replica_host])
        return step(stepper, state)

    with Collectives() as seen, patch.object(Stepper, "step", marked):
        if own_loader:
            trainer(values, train=rows(40).split(3)).train()
        else:
            train(values)
    return [sum(call.group in hosts for call in seen.calls[a:b]) for a, b in pairwise(marks)]


@pytest.mark.parametrize(
    ("own_loader", "parallelism"), [(False, {}), (False, {"tp": 2}), (False, {"pp": 2}), (True, {})]
)
def test_a_step_that_does_not_log_has_one_host_exchange(tmp_path, own_loader, parallelism):
    values = (recipe if own_loader else tiny)(
        tmp_path,
        training={"train_iters": 5, "log_interval": 100},
        validation=...,
        checkpoint={"async_save": True},
        parallelism=parallelism,
    )
    for counts in run_ranks(2, _host_exchanges_in_each_step, values, own_loader):
        # A loader's first step must also learn how many rows there are to begin with.
        assert counts == [1 + own_loader, 1, 1, 1]


def _largest_messages(values, documents):
    """The most bytes of any one host message, and the kinds of large collective in the rounds."""
    round_, in_rounds = Validator.round, []

    def watched(*args):
        start = len(seen.calls)
        records = round_(*args)
        in_rounds.extend(seen.calls[start:])
        return records

    def loaders(context):
        return {"own": [rows(documents)[context.replica :: context.replicas]]}

    with Collectives() as seen, patch.object(Validator, "round", watched):
        scored = trainer(values, loaders).evaluate()
    assert [record["documents"] for record in scored.values()] == [documents] * 2
    on_host = [call for call in seen.calls if call.name in ("allgather_", "broadcast_")]
    per_document = [call for call in in_rounds if call.group is dist.group.WORLD]
    return max(c.size for c in on_host if c.size < 2**19), [(c.name, c.size) for c in per_document]


def test_documents_scores_are_summed_onto_one_rank_and_never_gathered(tmp_path):
    found = {}
    for documents in (10, 900):
        sets = {"file": write_texts(tmp_path / "set.jsonl", texts(documents, longest=5))}
        options = {"sets": sets, "eval_global_batch_size": 300}
        values = recipe(tmp_path, data={"tokenizer": "bytes"}, validation=options)
        found[documents] = run_ranks(3, _largest_messages, values, documents)
    for (few, _), (many, reductions) in zip(found[10], found[900], strict=True):
        assert many < few + 100  # only the digits of some counts
        assert reductions == [("reduce_", 3 * 8 * 900)] * 2


def _communicators_before_and_after_the_search(values):
    """As NCCL keeps them: one for a group, and one for a pair of its ranks that talk unbatched."""
    fit, batched, before = parts.fit_micro_batches, dist.batch_isend_irecv, set()

    def used():
        return {
            (call.group.group_name, call.name, call.peer) if call.peer is not None else call.group
            for call in seen.calls
            if dist.get_backend(call.group) != "fake" and call.group not in on_host
        }

    def noted_batch(operations):
        start = len(seen.calls)
        works = batched(operations)
        seen.calls[start:] = [c._replace(name=f"batched {c.name}") for c in seen.calls[start:]]
        return works

    def noted_fit(*args):
        before.update(used())
        return fit(*args)

    def noted_group(*args, new_group=dist.new_group, **options):
        group = new_group(*args, **options)
        on_host.update([group] if options.get("backend") == "gloo" else [])
        return group

    on_host = set()
    with (
        Collectives() as seen,
        patch.object(parts, "fit_micro_batches", noted_fit),
        patch.object(dist, "batch_isend_irecv", noted_batch),
        patch.object(dist, "new_group", noted_group),
    ):
        train(values)
    return len(before), [str(late) for late in used() - before]


@pytest.mark.parametrize(
    ("ranks", "parallelism"),
    [
        (4, {"dp_replicate": 2}),
        (4, {"tp": 2, "pp": 2}),
        (3, {"pp": 3, "virtual_stages": 2}),
        pytest.param(3, {"pp": 3}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_communicator_is_made_before_the_search(tmp_path, ranks, parallelism):
    model = {"num_hidden_layers": 6, "tie_word_embeddings": True}
    values = tiny(tmp_path, model=model, training={"train_iters": 1}, parallelism=parallelism)
    for made, late in run_ranks(ranks, _communicators_before_and_after_the_search, values):
        assert made >= 3 and late == []


def _exchanges_for_three_posts():
    exchange, rank, heard = Exchange(dist.group.WORLD), dist.get_rank(), []
    with Collectives() as seen:
        first = exchange.post(torch.tensor([rank, -rank]))
        exchange.post(torch.tensor([7 * rank]), then=lambda values: heard.append(values.tolist()))
        last = exchange.post(torch.tensor([5]))
        return last().tolist(), first().tolist(), heard, len(seen.calls)


def test_what_was_posted_travels_in_one_message():
    assert run_ranks(3, _exchanges_for_three_posts) == [([5], [2, 0], [[14]], 1)] * 3
