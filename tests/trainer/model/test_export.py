from unittest.mock import patch

import pytest
import torch

from heldout.checkpointing import checkpoint
from heldout.trainer import RunError
from heldout.trainer.commands.export import export
from heldout.trainer.model import export as exporting
from tests.data.helpers import TEMPLATE
from tests.runs import BOS, EOS, changed, evaluate, records, tensors, tiny, train, write_texts
from tests.trainer.model.folders import exported, loss_on_set_a, starting_from, write_model
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow


def test_the_newest_a_chosen_or_the_best_checkpoint_is_exported_with_its_loss(tmp_path):
    values = tiny(tmp_path, checkpoint={"save_interval": 2, "keep_best": "unlike"})
    values["validation"]["sets"]["unlike"] = write_texts(tmp_path / "z.jsonl", ["XYZ123" * 9])
    train(values)
    loss = {record["step"]: record["loss"] for record in records(values, "validation", "a")}
    best = min(records(values, "validation", "unlike"), key=lambda record: record["loss"])["step"]
    assert best != 4
    for index, (choice, step) in enumerate([({}, 4), ({"step": 2}, 2), ({"best": True}, best)]):
        model = exported(tmp_path / "run", tmp_path / str(index), **choice)
        assert (model.dtype, loss_on_set_a(model)) == (torch.float32, loss[step])


def test_a_best_checkpoint_that_is_also_the_newest_is_verified_once(tmp_path):
    loss = train(tiny(tmp_path, checkpoint={"keep_best": "a"}))["a"]["loss"]
    with patch.object(checkpoint, "verify", wraps=checkpoint.verify) as verify:
        model = exported(tmp_path / "run", tmp_path / "out", best=True)
    assert (verify.call_count, loss_on_set_a(model)) == (1, loss)


@pytest.mark.parametrize(
    ("precision", "asked", "expected"),
    [("float64", None, "float64"), ("bf16", None, "float32"), ("fp32", "bfloat16", "bfloat16")],
)
def test_shards_hold_the_master_precision_unless_told_otherwise(
    tmp_path, monkeypatch, precision, asked, expected
):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 10_000)
    values = tiny(tmp_path, training={"train_iters": 1, "precision": precision}, validation=...)
    train(values)
    model = exported(tmp_path / "run", tmp_path / "out", dtype=asked)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    ours = {f"model.{name.removeprefix('model.')}": t for name, t in model.state_dict().items()}
    saved = {name: t.to(getattr(torch, expected)) for name, t in tensors(values).items()}
    torch.testing.assert_close(ours, saved, rtol=0, atol=0)


def test_the_tokenizer_and_its_template_come_along(tmp_path):
    from transformers import AutoTokenizer

    write_model(folder := tmp_path / "model", "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    train(starting_from(folder, training={"train_iters": 1}, validation=...))
    export(tmp_path / "run", tmp_path / "out", None, False, None, False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (BOS, EOS)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "é"}])["input_ids"]
    assert ids == [BOS, *"user: é".encode(), EOS, *b"\n"]


def test_tied_embeddings_trained_in_a_pipeline_keep_their_loss_through_export(tmp_path):
    values = tiny(tmp_path, model={"tie_word_embeddings": True}, training={"train_iters": 5})
    loss = train(changed(values, parallelism={"pp": 2}), ranks=2)["a"]["loss"]
    model = exported(tmp_path / "run", tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert loss == loss_on_set_a(model)
    again = starting_from(tmp_path / "out", run_dir=...)
    assert evaluate(again)["a"]["loss"] == loss_on_set_a(model)


def test_an_export_that_cannot_be_made_says_why_and_writes_nothing(tmp_path):
    train(tiny(tmp_path, training={"train_iters": 1}, validation=...))
    before = sorted(tmp_path.rglob("*"))
    for out, step, best, message in [
        (tmp_path, None, False, "is not an empty folder"),
        (tmp_path / "out", 7, False, "no checkpoint of step 7; it has step-00000001"),
        (tmp_path / "out", None, True, "takes checkpoint.keep_best"),
        (tmp_path / "out", 1, True, "give one of them"),
    ]:
        with pytest.raises(RunError, match=message):
            export(tmp_path / "run", out, step, best, None, False)
    assert sorted(tmp_path.rglob("*")) == before


def test_the_best_step_is_not_passed_off_as_trained_when_it_is_step_0(tmp_path, capsys):
    unlike = write_texts(tmp_path / "unlike.jsonl", ["XYZ" * 9, "0123456789"])
    values = tiny(tmp_path, checkpoint={"keep_best": "a", "save_interval": 2, "keep_last": 9})
    values["validation"]["sets"]["kept"] = {"path": unlike, "max_regression": 0}
    values["training"]["train_iters"], values["optimizer"]["lr"] = 6, 0.1
    train(values)
    step, delta = min(
        ((r["step"], r["delta"]) for r in records(values, name="kept")[1:]), key=lambda x: x[1]
    )
    assert delta > 0
    capsys.readouterr()
    exported(tmp_path / "run", tmp_path / "out", best=True)
    assert (
        "This is the untrained model, as the run began with it, because no trained step met the "
        f"budget. Step {step} came closest: kept was {delta:.4f} nats above its baseline, past its "
        f"max_regression of 0. To export it, give --step {step}"
    ) in said(capsys)
