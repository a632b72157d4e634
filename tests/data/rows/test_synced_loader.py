import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from heldout.checkpointing import tagged
from heldout.data.errors import DataError
from heldout.data.rows.synced_loader import Replicas, SyncedLoader, deal

ROWS = torch.arange(11)[:, None].repeat(1, 3)  # row n is the token n, three times


def synced(loader, **options):
    return SyncedLoader(loader, "mine", Replicas(), local_batch_size=4, seq_len=8, **options)


def steps(stream, count):
    """The rows of each of `count` takes, with a new pass whenever one ends."""
    taken = []
    while len(taken) < count:
        if stream.passes and (local := stream.take(4)):
            taken.append(local.batch.inputs[:, 0].tolist())
        else:
            assert any(stream.taken) or not stream.passes, "a pass was empty"
            stream.start_pass(seed=stream.passes, epoch=stream.passes)
    return taken


class Draws:
    """Endless, from torch's global generator."""

    def __iter__(self):
        while True:
            yield torch.randint(1000, (3, 3))


class Counts:
    """Can be put back in its place only by its state."""

    def __init__(self, start):
        self.at = start

    def __iter__(self):
        while True:
            self.at += 1
            yield torch.tensor([[self.at + 1000 * int(torch.randint(9, ()))] * 3] * 3)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Remembers(Counts):
    """Restored at its end, it first yields nothing."""

    resuming = False

    def __iter__(self):
        self.at, self.resuming = self.at * self.resuming, False
        while self.at < len(ROWS):
            self.at += 3
            yield ROWS[self.at - 3 : self.at]

    def load_state_dict(self, state):
        self.at, self.resuming = state["at"], True


def test_rows_are_dealt_in_turn_among_the_replicas_that_have_any():
    assert deal([9, 9, 9], wanted=4, most=2) == [2, 1, 1]
    assert deal([0, 9, 1], wanted=6, most=2) == [0, 2, 1]


def test_batches_of_any_shape_are_recut_without_losing_a_row():
    stream = synced([ROWS[:1], ROWS[1:7].repeat(1, 2), ROWS[7:7], ROWS[7:]])
    assert steps(stream, 4) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [0, 1, 2, 3]]


def test_a_loader_may_reuse_its_tensor():
    def loader():
        tensor = torch.zeros(1, 3).long()
        for number in range(4):
            yield tensor.fill_(number)

    assert steps(synced(loader()), 1) == [[0, 1, 2, 3]]


def test_a_loader_has_its_own_stream_of_random_numbers():
    before = torch.get_rng_state()
    drawn = [row for step in steps(synced(Draws()), 6) for row in step]
    assert torch.get_rng_state().equal(before)
    generator = torch.Generator().manual_seed(0)
    expected = [torch.randint(1000, (3, 3), generator=generator)[:, 0] for _ in range(8)]
    assert drawn == torch.cat(expected).tolist()


def by_sampler():
    return DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS, 1, 0))


def stateful_and_shuffled():
    torch.manual_seed(1)  # its sampler takes a seed when it is made
    return StatefulDataLoader(ROWS, 3, shuffle=True)


LOADERS = {
    "shuffled": lambda: DataLoader(ROWS, 3, shuffle=True),
    "sampler": by_sampler,
    "stateful": lambda: StatefulDataLoader(ROWS, 3),
    "stateful and shuffled": stateful_and_shuffled,
    "remembers": lambda: Remembers(0),
    "draws": Draws,
}


@pytest.mark.parametrize("kind", ["shuffled", "sampler"])
def test_each_pass_is_shuffled_anew(kind):
    rows = [row for step in steps(synced(LOADERS[kind]()), 6) for row in step]
    assert sorted(rows[:11]) == sorted(rows[11:]) == list(range(11))
    assert rows[:11] != rows[11:]


def restored(stream, loader):
    again = synced(loader)
    again.load_state_dict(tagged.loads(tagged.dumps(stream.state_dict())))
    return again


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_restored_at_any_step_goes_on_with_the_same_rows(kind):
    expected = steps(synced(LOADERS[kind]()), 9)
    for stop in range(8):
        stream = synced(LOADERS[kind]())
        first = steps(stream, stop)
        stream = restored(stream, LOADERS[kind]())
        first += steps(stream, 1)
        assert first + steps(restored(stream, LOADERS[kind]()), 8 - stop) == expected


def test_state_survives_a_save_that_comes_before_the_next_read():
    stream = synced(Counts(0))
    steps(stream, 2)
    twice = restored(restored(stream, Counts(50)), Counts(90))
    assert steps(twice, 4) == steps(stream, 4)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (None, "must be iterable; got NoneType"),
        ([ROWS.repeat(1, 4)], "11 tokens wide; raise data.seq_len"),
        ([(ROWS[:2], ROWS[:2] - 1)], "the id -1; mask a target with -100"),
        ([(ROWS[:10], ROWS[1:])], "the id 10, but the model's ids end at 9"),
    ],
)
def test_a_bad_loader_is_refused_by_name(loader, message):
    with pytest.raises(DataError, match=f"^mine: .*{message}"):
        steps(synced(loader, vocab_size=10), 1)
