"""Vision-language models, against their own processor and `forward` on one conversation."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from heldout.data.rows.loader import LocalBatches
from heldout.trainer import DataError, Recipe, RunError, Trainer
from heldout.trainer.commands.export import export
from heldout.trainer.setup.job import StartingPoint, UserParts
from heldout.trainer.setup.planning import plan_job
from heldout.trainer.setup.released import Precedent
from tests.images import (
    reference_inputs,
    reference_processor,
    write_conversations,
    write_vision_model,
)
from tests.runs import assert_same_run, changed, evaluate, records, state, tensors, train
from tests.trainer.model.folders import starting_from

pytestmark = pytest.mark.slow


def vision_run(root, family):
    """Returns the model, a recipe with a text set and an image set, and that set's content."""
    model = write_vision_model(root / "model", family)
    values = starting_from(root / "model", optimizer={"lr": 1e-3})
    write_conversations(root / "pictures.jsonl", 12, images=(1, 0, 0, 2, 0, 0))
    held = write_conversations(root / "held.jsonl", 5, seed=1)
    sources = {"text": values["data"]["train"], "pictures": str(root / "pictures.jsonl")}
    values["data"] |= {"seq_len": 192, "train": sources}
    values["training"]["global_batch_size"] = 4
    values["validation"]["sets"]["pictures"] = str(root / "held.jsonl")
    return model, values, held


def reply_nats(model, root, conversations):
    """Each reply's bytes and the token that ends it, in a pass of their own."""
    processor, nats = reference_processor(root / "model"), []
    for messages in conversations:
        inputs = reference_inputs(processor, messages, root)
        ids = inputs["input_ids"][0]
        reply = torch.tensor(list(messages[-1]["content"].encode()))
        start = int((ids.unfold(0, len(reply), 1) == reply).all(1).nonzero()[-1])
        losses = F.cross_entropy(model(**inputs).logits[0, :-1], ids[1:], reduction="none")
        nats.append(losses[start - 1 : start + len(reply)])
    return torch.cat(nats).double()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_packed_conversations_score_and_train_as_each_does_alone(tmp_path, family):
    model, values, held = vision_run(tmp_path, family)
    values["data"]["train"] = str(tmp_path / "held.jsonl")
    rows = evaluate(values)["pictures"]["samples"]
    assert rows < len(held)
    options = {"epochs": 1, "train_iters": ..., "global_batch_size": 1}
    values = changed(values, training=options, data={"seq_len": 512}, optimizer={"grad_clip": 0})
    train(values)

    nats = reply_nats(model, tmp_path, held)
    nats.mean().backward()
    baseline = records(values, "validation", "pictures")[0]
    assert baseline["tokens"] == len(nats)
    assert baseline["loss"] == pytest.approx(nats.mean().item(), abs=1e-5)
    (step,) = records(values, "train")
    assert step["tokens"] == len(nats)
    moments = tensors(values, "optimizer.exp_avg.")  # a tenth of the first gradient
    for name, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        actual = 10 * moments[f"optimizer.exp_avg.lm.{name}"]
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    _, values, _ = vision_run(tmp_path_factory.mktemp("vision"), "qwen3_5")
    values["validation"] |= {"eval_iters": 1, "eval_global_batch_size": 2}
    # This model magnifies fp32's rounding in its gradient, on some processors past the tolerance.
    values["training"]["precision"] = "float64"
    train(values)
    return values


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (4, [{"tp": 2}, {"pp": 2}]),
        pytest.param(4, [{}, {}], marks=pytest.mark.exhaustive),
        pytest.param(8, [{"tp": 4}, {"tp": 2, "pp": 2}], marks=pytest.mark.exhaustive),
    ],
)
def test_ranks_with_and_without_images_resume_as_one_process(one_process, tmp_path, ranks, layouts):
    options = {"exit_interval": 2, "micro_batch_size": 1}
    values = changed(one_process, run_dir=tmp_path / "run", training=options)
    for layout in layouts:
        train(changed(values, parallelism=layout), ranks)
    assert_same_run(values, one_process, 1e-5)
    key = "consumed_valid_samples_per_set"
    assert state(values)[key] == state(one_process)[key]


@pytest.mark.parametrize(
    "options", [{"lora": {"rank": 2}}, {"freeze": ["language_model", "lm_head"]}], ids=str
)
def test_ranks_stay_in_step_when_only_images_give_the_layers_a_gradient(tmp_path, options):
    _, alone, _ = vision_run(tmp_path, "gemma3")
    alone = changed(alone, model=options, training={"global_batch_size": 2, "train_iters": 8})
    train(alone)
    split = changed(alone, run_dir=tmp_path / "split")
    train(split, 2)
    assert_same_run(split, alone, 1e-5)
    if "freeze" in options:  # some steps had no image, and so nothing to train
        assert {record["grad_norm"] > 0 for record in records(alone, "train")} == {True, False}


def test_a_run_from_before_images_were_read_goes_on_without_them(tmp_path, monkeypatch, capfd):
    _, values, _ = vision_run(tmp_path, "gemma3")
    values["training"]["exit_interval"] = 2
    with monkeypatch.context() as earlier:
        earlier.setattr(StartingPoint, "precedent", lambda _: Precedent(2))
        train(values)
    capfd.readouterr()
    train(values)
    assert "a new run would read its conversations" in " ".join(capfd.readouterr().out.split())
    first, *_, last = records(values, "validation", "pictures")
    assert (last["step"], last["fingerprint"]) == (4, first["fingerprint"])
    fresh = evaluate(changed(values, run_dir=tmp_path / "new"))["pictures"]
    assert fresh["fingerprint"] != first["fingerprint"]


@pytest.mark.parametrize("how", ["text only", "frozen", "trained"])
def test_the_export_is_whole_and_its_tower_changes_only_if_it_was_trained(tmp_path, how):
    model, values, held = vision_run(tmp_path, "qwen3_5")
    if how == "text only":
        del values["data"]["train"]["pictures"]
    if how == "frozen":
        values["model"]["freeze"] = ["visual"]
    loss = train(values, 2)["pictures"]["loss"]
    export(tmp_path / "run", tmp_path / "out", None, False, None, False)
    after, report = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert loss == pytest.approx(reply_nats(after, tmp_path, held).mean().item(), abs=1e-5)
    moved = {n for n, p in after.named_parameters() if not p.equal(model.get_parameter(n))}
    assert any("language_model" in name for name in moved)
    assert any("visual" in name for name in moved) == (how == "trained")


def test_context_parallelism_refuses_images_before_the_model_is_built(tmp_path):
    _, values, _ = vision_run(tmp_path, "gemma3")
    recipe = Recipe.model_validate(changed(values, parallelism={"cp": 2}))
    with pytest.raises(RunError, match=r"cp 2 is not possible: .*pictures has images"):
        plan_job(recipe, 2, UserParts(), training=True)


def test_a_loader_s_images_reach_the_model_and_what_it_lacks_is_warned_of(tmp_path, capfd):
    model, values, held = vision_run(tmp_path, "qwen3_5")
    processor = reference_processor(tmp_path / "model")
    batches = [reference_inputs(processor, messages, tmp_path) for messages in held]
    with torch.no_grad():
        losses = [model(**batch, labels=batch["input_ids"]).loss for batch in batches]
    targets = torch.tensor([batch["input_ids"].numel() - 1 for batch in batches])
    loaders = {"mine": [batch | {"quality": torch.ones(1)} for batch in batches]}
    result = Trainer(Recipe.model_validate(values), validation_loaders=loaders).evaluate()
    expected = (torch.stack(losses) * targets).sum() / targets.sum()
    assert result["mine"]["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert capfd.readouterr().out.count("takes no quality") == 1


@pytest.mark.parametrize("settings", [{"size": {"longest_edge": 256}}, {"max_pixels": 256}])
def test_the_processor_s_settings_are_overridden_and_exported(tmp_path, settings):
    _, values, held = vision_run(tmp_path, "qwen3_5")
    usual = evaluate(values)["pictures"]["loss"]
    values = changed(values, data={"image_processor": settings}, model={"add_tokens": ["<x>"]})
    loss = train(changed(values, training={"train_iters": 1}))["pictures"]["loss"]
    assert abs(records(values, "validation", "pictures")[0]["loss"] - usual) > 1e-3
    shutil.rmtree(tmp_path / "model")
    export(tmp_path / "run", tmp_path / "model", None, False, None, False)
    after = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    assert loss == pytest.approx(reply_nats(after, tmp_path, held).mean().item(), abs=1e-5)


def test_a_setting_that_the_processor_lacks_is_refused(tmp_path):
    _, values, _ = vision_run(tmp_path, "qwen3_5")
    with pytest.raises(DataError, match=r"data.image_processor.max_pixel: .* no such setting"):
        evaluate(changed(values, data={"image_processor": {"max_pixel": 256}}))


def test_an_image_that_vanishes_in_mid_run_is_a_one_line_error(tmp_path):
    _, values, _ = vision_run(tmp_path, "qwen3_5")
    job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
    shutil.rmtree(tmp_path / "pictures_images")
    with pytest.raises(
        DataError, match=r"\A[^\n]*pictures.jsonl:\d+: cannot read the image[^\n]*\Z"
    ):
        LocalBatches(job.train_rows, 0, [32], 0).take(job.train_rows)
