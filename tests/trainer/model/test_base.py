"""An adapter's base is known by its tensors."""

import pytest

from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.trainer.model.base import BaseFinder
from heldout.trainer.model.saved import WeightSource
from tests.runs import SIZES, changed, evaluate, texts, tiny, train, write_texts


@pytest.mark.slow
def test_base_may_be_saved_again_with_more_scores(tmp_path):
    first = tiny(tmp_path, training={"train_iters": 1})
    train(first)
    before = open_checkpoint(tmp_path / "run")
    # Earlier adapters recorded the digest of the whole checkpoint.
    earlier = WeightSource(checkpoint=before.path, digest=before.digest, vocab_size=259)
    assert BaseFinder().find(earlier).checkpoint == before.path

    adapter = changed(
        first,
        run_dir=tmp_path / "adapter",
        model=SIZES | {"lora": {"rank": 2}},
        checkpoint={"finetune_from": first["run_dir"]},
    )
    trained = train(adapter)
    more = first["validation"]["sets"] | {"c": write_texts(tmp_path / "c.jsonl", texts(3))}
    train(changed(first, validation={"sets": more}))
    assert open_checkpoint(tmp_path / "run").digest != before.digest
    assert evaluate(adapter)["a"]["loss"] == trained["a"]["loss"]
