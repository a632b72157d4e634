"""LoRA against PEFT, its checkpoints and its exports."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from heldout.trainer import Recipe, RunError
from heldout.trainer.commands.export import export
from heldout.trainer.model.names import hugging_face_name
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import BOS, assert_same_run, changed, evaluate, records, tensors, train
from tests.trainer.model.folders import exported, loss_on_set_a, starting_from, write_model
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

LORA = {"rank": 4, "alpha": 6}
GPT2 = {"vocab_size": 259, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "gpt2": ("gpt2", {"sizes": GPT2 | NO_DROPOUT}),
    "phi3": ("phi3", {}),
}
UNUSUAL = {
    "scaled embeddings": ("gemma2", {"head_dim": 4}),
    "a bias in the head": ("phi", {}),
    "a router that subclasses Linear": ("phimoe", {"num_local_experts": 4}),
    "a state-space model": ("mamba", {}),
}


def lora_run(folder, name="llama", model=None, **changes):
    family, options = (MODELS | UNUSUAL)[name]
    base = write_model(folder / "base", family, **options)
    return base, starting_from(folder / "base", {"lora": LORA, **(model or {})}, **changes)


def in_peft(values, out, step=None):
    from peft import AutoPeftModelForCausalLM

    export(Recipe.model_validate(values).run_dir, out, step, False, None, False, adapter=True)
    return AutoPeftModelForCausalLM.from_pretrained(out, is_trainable=True)


def summed_loss(model, rows):
    """Each document of each row in a forward pass of its own."""
    total, count = 0, 0
    for row in rows:
        starts = [i for i, position in enumerate(row.positions) if position == 0][1:]
        pieces = (torch.as_tensor(t).tensor_split(starts) for t in (row.inputs, row.targets))
        for x, y in zip(*pieces, strict=True):
            total += F.cross_entropy(model(x[None]).logits[0], y, reduction="sum")
            count += len(y)
    return total, count


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_are_pefts_from_the_same_adapter(tmp_path, name):
    # With these betas, the first moment is the last step's gradient.
    optimizer = {"betas": [0, 0.9], "grad_clip": None, "schedule": "constant"}
    checkpoint = {"save_interval": 1, "keep_last": 9}
    _, values = lora_run(tmp_path, name, optimizer=optimizer, checkpoint=checkpoint)
    train(values)
    rows = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True).train_rows

    for step in (0, 3):  # at first B is zero, and so is A's gradient
        peft = in_peft(values, tmp_path / f"adapter-{step}", step)
        total, count = summed_loss(peft, [rows[i] for i in range(8 * step, 8 * step + 8)])
        (total / count).backward()
        assert records(values, "train")[step]["loss"] == pytest.approx(
            total.item() / count, abs=1e-5
        )
        prefix = "optimizer.exp_avg."
        ours = {
            f"base_model.model.{hugging_face_name(key.removeprefix(prefix))}.default.weight": value
            for key, value in tensors(values, prefix, step + 1).items()
        }
        theirs = {key: p.grad for key, p in peft.named_parameters() if p.requires_grad}
        assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-2
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_all_linear_means_what_it_does_in_peft(tmp_path, name):
    from peft import LoraConfig, get_peft_model

    base, values = lora_run(tmp_path, name, training={"train_iters": 1})
    train(values)
    peft = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear"))
    shapes = {key: p.shape for key, p in peft.named_parameters() if p.requires_grad}
    assert shapes == {
        f"base_model.model.{hugging_face_name(key.removeprefix('model.'))}.default.weight": t.shape
        for key, t in tensors(values).items()
    }


@pytest.mark.parametrize(
    ("name", "tokens"),
    [*((name, None) for name in MODELS), *((n, ["ab", "cd", "e "]) for n in MODELS | UNUSUAL)],
)
def test_both_exports_give_the_logits_that_were_scored(tmp_path, name, tokens):
    from transformers import AutoTokenizer

    base, values = lora_run(tmp_path, name, {"add_tokens": tokens})
    for source in (values["data"], values["validation"]["sets"]):
        key = "train" if "train" in source else "a"
        source[key] = {"path": source[key], "special_tokens": True}
    results = train(values)
    merged = exported(tmp_path / "run", tmp_path / "merged")
    peft = in_peft(values, tmp_path / "adapter").eval()

    assert results["a"]["delta"] < -0.01
    for model, folder in ((merged, "merged"), (peft, "adapter")):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert tokenizer("ab").input_ids == ([BOS, 258] if tokens else [BOS, 97, 98])
        assert results["a"]["loss"] == loss_on_set_a(model, tokenizer=tokenizer)
    before, after = (m.get_input_embeddings().weight for m in (base, merged))
    assert after[:258].equal(before[:258])
    if tokens:
        assert len(after) == 261
        assert (after[258:] - before[:258].mean(0)).abs().amax(1).min() > 1e-3


def test_a_checkpoint_holds_only_the_adapter_and_its_moments(tmp_path):
    _, values = lora_run(tmp_path, model={"lora": {"rank": 2, "targets": ["q_proj", "1.mlp.up*"]}})
    train(values)
    layers = ["layers.0.self_attn.q_proj", "layers.1.self_attn.q_proj", "layers.1.mlp.up_proj"]
    assert tensors(values, "").keys() == {
        f"{part}.{layer}.lora_{matrix}"
        for part in ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
        for layer in layers
        for matrix in "AB"
    }
    assert records(values, "validation")[-1]["loss"] == loss_on_set_a(
        in_peft(values, tmp_path / "o")
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_resumed_run_is_the_same_run(tmp_path, name):
    _, whole = lora_run(tmp_path, name, {"add_tokens": ["ab", "cd"]})
    train(whole)
    paused = changed(whole, run_dir=tmp_path / "paused", training={"exit_interval": 1})
    for _ in range(4):
        train(paused)
    assert_same_run(paused, whole)
    assert evaluate(paused)["a"]["loss"] == records(whole, "validation")[-1]["loss"]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_base_may_move_but_not_change(tmp_path, name):
    base, values = lora_run(tmp_path, name, training={"exit_interval": 2})
    train(values)
    shutil.copytree(tmp_path / "base", tmp_path / "moved")
    with torch.no_grad():
        next(base.parameters())[0, 0] += 1e-3
    base.save_pretrained(tmp_path / "base")

    for use in (train, evaluate, lambda _: exported(tmp_path / "run", tmp_path / "out")):
        with pytest.raises(RunError, match="the adapter's base has changed"):
            use(values)
    assert not (tmp_path / "out").exists()
    moved = str(tmp_path / "moved")
    export(tmp_path / "run", tmp_path / "early", None, False, None, False, base=moved)
    result = train(changed(values, model={"from_pretrained": moved}))["a"]
    assert result["step"] == 4
    assert result["loss"] == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out"))


def test_a_relative_base_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, values = lora_run(tmp_path, model={"from_pretrained": "base"})
    loss = train(values)["a"]["loss"]
    monkeypatch.chdir(tmp_path / "run")
    assert evaluate(values)["a"]["loss"] == loss
    in_peft(values, tmp_path / "adapter")
    with pytest.raises(RunError, match="is an adapter; give a model that has it merged in"):
        evaluate(starting_from(tmp_path / "adapter", run_dir=...))
    with pytest.raises(RunError, match="is a model and not a run"):
        train(changed(values, run_dir="two", checkpoint={"finetune_from": "../base"}))


def test_a_base_that_is_a_run_may_move_too(tmp_path, capsys):
    _, one = lora_run(tmp_path)
    train(one)
    start = {"finetune_from": one["run_dir"]}
    two = changed(one, run_dir=tmp_path / "two", model={"lora": True}, checkpoint=start)
    loss = train(two)["a"]["loss"]
    assert "is the base of this run's adapter, so keep it" in said(capsys)
    moved = str((tmp_path / "run").rename(tmp_path / "moved"))
    with pytest.raises(RunError, match=r"cannot be read.*--base"):
        exported(tmp_path / "two", tmp_path / "out")
    export(tmp_path / "two", tmp_path / "out", None, False, None, False, base=moved)
    assert evaluate(starting_from(tmp_path / "out", run_dir=...))["a"]["loss"] == pytest.approx(
        loss
    )
    assert evaluate(changed(two, checkpoint={"finetune_from": moved}))["a"]["loss"] == loss


@pytest.mark.parametrize("change", [{"lora": None}, {"lora": {"rank": 4}}, {"freeze": "*.0.*"}])
def test_a_resume_refuses_another_adapter(tmp_path, change):
    _, values = lora_run(tmp_path, training={"exit_interval": 2})
    train(values)
    with pytest.raises(RunError, match=r"change its past: model\.lora"):
        train(changed(values, model=change))


@pytest.mark.parametrize(
    ("name", "described"), [("llama", True), ("llama", False), ("gpt2", False)]
)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"lora": LORA}, {"lora": LORA}),
        ({"lora": LORA}, {"lora": {"rank": 4, "alpha": 1}}),
        ({"lora": LORA, "add_tokens": ["<a>"]}, {"add_tokens": ["<a>"]}),
        ({"lora": LORA, "add_tokens": ["<a>", "<b>"]}, {"lora": LORA}),
        ({}, {"lora": LORA, "add_tokens": ["<a>", "<b>"]}),
    ],
    ids=["same", "another", "merged", "tokens-kept", "from-full"],
)
def test_a_second_stage_starts_where_the_first_ended(tmp_path, name, described, first, second):
    _, one = lora_run(tmp_path, name, {"lora": None} | first)
    ended = train(one)["a"]["loss"]
    two = one | {
        "model": ({"from_pretrained": str(tmp_path / "base")} if described else {}) | second
    }
    start = {"finetune_from": one["run_dir"]}
    two = changed(two, run_dir=tmp_path / "two", checkpoint=start, training={"exit_interval": 2})
    train(two)
    result = train(two)["a"]

    # Two more tokens take their share of the probability.
    tolerance = 1e-2 if len(second.get("add_tokens", ())) == 2 else 1e-5
    assert records(two, "validation")[0]["loss"] == pytest.approx(ended, abs=tolerance)
    assert result["step"] == 4 and result["loss"] < ended
    assert result["loss"] == loss_on_set_a(exported(tmp_path / "two", tmp_path / "out"))
    if first == second:  # the adapter goes on, so it still suits the first base
        assert result["loss"] == loss_on_set_a(in_peft(two, tmp_path / "adapter"))


def test_an_adapter_that_peft_cannot_use_as_it_is_says_so(tmp_path, capsys):
    _, one = lora_run(tmp_path, model={"lora": None})
    train(one)
    with pytest.raises(RunError, match=r"--adapter: .* was not trained with model\.lora"):
        in_peft(one, tmp_path / "out")
    model, start = {"lora": True, "rope_theta": 500}, {"finetune_from": one["run_dir"]}
    train(changed(one, run_dir=tmp_path / "two", model=model, checkpoint=start))
    capsys.readouterr()
    export(tmp_path / "two", tmp_path / "out", None, False, None, False, adapter=True)
    said = " ".join(capsys.readouterr().out.split())
    assert "export that too" in said and "the run changed rope_theta" in said
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (None, 16, 32)


def test_dropout_acts_in_training_only(tmp_path):
    _, plain = lora_run(tmp_path)
    dropping = changed(plain, run_dir=tmp_path / "b", model={"lora": LORA | {"dropout": 0.5}})
    train(plain)
    result = train(dropping)["a"]
    assert records(dropping, "train")[-1]["loss"] != records(plain, "train")[-1]["loss"]
    assert result["loss"] == loss_on_set_a(exported(tmp_path / "b", tmp_path / "out"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"lora": {"targets": "query"}}, '"query" names no linear layer.*q_proj'),
        ({"lora": {"targets": "lm_head"}}, "the head take no adapter"),
        ({"freeze": "*"}, "covers every layer in model.lora.targets"),
        ({"freeze": "*", "lora": None}, "nothing is left to train"),
        ({"freeze": "embedding"}, '"embedding" matches no parameter.*model.embed_tokens.weight'),
    ],
)
def test_a_transform_that_would_do_nothing_is_refused(tmp_path, model, message):
    with pytest.raises(RunError, match=message):
        train(lora_run(tmp_path, model=model)[1])
    assert not (tmp_path / "run/metrics.jsonl").exists()
