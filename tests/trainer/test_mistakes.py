"""What a newcomer is likeliest to get wrong. Each gets one short message that says what to do."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import save, tiny
from tests.trainer.command import heldout

OVERRIDES = {
    "optimizer.weight_decy=0": "optimizer.weight_decy: unknown key; did you mean weight_decay?",
    "validaton.eval_interval=5": "validaton: unknown key; did you mean validation?",
    "training.lr=1e-4": "training.lr: unknown key; did you mean optimizer.lr?",
    "training.seed=1": "did you mean seed, at the top level?",
    "training.num_train_epochs=3": "did you mean training.epochs?",
    "optimizer.lr=fast": "optimizer.lr: expected a number (got 'fast')",
    "training.micro_batch_size=0.5": "expected 'auto' or a whole number (got 0.5)",
    "training.precision=fp16": "'bf16', 'fp32' or 'float64' (got 'fp16')",
    "model=org/name": "model: expected a mapping, such as {from_pretrained: ...}",
    "logging.wandb=true": "logging.wandb: expected a mapping, such as {project: ...}",
    "optimizer.lr": "write an override as key=value",
    "data={}": "data.seq_len: is required. Input and target pairs in one sample.",
    "run_dir=null": "run_dir: is required to train; give the folder",
    "training.global_batch_size=null": "training.global_batch_size: is required to train",
    "data.tokenizer=null": "data.tokenizer is required for a model built from sizes",
    "validation.sets.a=aa.jsonl": 'validation.sets.a: no file matches "aa.jsonl" (looked in',
    "validation.sets.a=content.jsonl": "text_field",
    "validation.sets.a=broken.jsonl": "validation.sets.a: broken.jsonl:2: ",
    "validation.sets.a=empty.jsonl": "validation.sets.a: no documents in empty.jsonl",
    "model.vocab_size=100": "data.tokenizer has 258 tokens, but the model's vocabulary has 100",
    "model.max_position_embeddings=8": "data.seq_len 16 is past the model's context of 8; shorten",
    "model.num_key_value_heads=3": "num_key_value_heads 3 must divide the 4 heads",
    "model={from_pretrained: org/gated}": '"org/gated" is gated: accept its terms',
    "model={from_pretrained: org/unknown}": "or a repository on the Hub",
    "parallelism.tp=2": "torchrun",
    "checkpoint.keep_best=loss": 'checkpoint.keep_best: no set matches "loss" (there are: a, b)',
    "run_dir=empty.jsonl/run": "run_dir: cannot write to empty.jsonl/run",
}
TEXTS = {
    "data:\n\tseq_len: 8": "line 2: not valid YAML: found character '\\t' that cannot start any "
    "token; indent with spaces",
    "data:\n  seq_len: 8\n   train: a": "line 3: not valid YAML: mapping values are not allowed "
    "here; check the indentation",
    "data:\n  train: *.jsonl": "put quotes around a value that starts with *",
    'data:\n  train: "C:\\data\\x.jsonl"': "use single quotes",
    "data: {seq_len: 8}\ntraining: {train_iters:5}": "with a space after the colon",
    "": "a recipe is a mapping",
}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys, hub):
    monkeypatch.chdir(tmp_path)
    save(tiny("."), "recipe.yaml")
    Path("content.jsonl").write_text('{"content": "abc"}\n')
    Path("broken.jsonl").write_text('{"text": "abc"}\n{"text": "ab\n')
    Path("empty.jsonl").touch()

    def refusal(*arguments):
        capsys.readouterr()
        assert heldout(*arguments) == 1
        [line] = capsys.readouterr().err.splitlines()
        print(line)
        assert line.startswith("error: ") and len(line.replace(str(tmp_path), "")) < 250
        return line

    return refusal


@pytest.mark.parametrize(("override", "advice"), OVERRIDES.items(), ids=list(OVERRIDES))
def test_a_wrong_value_stops_the_run_before_it_logs(refusal, override, advice):
    assert advice in refusal("train", "recipe.yaml", override)
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(("text", "advice"), TEXTS.items())
def test_a_slip_in_the_yaml_is_explained(refusal, text, advice):
    Path("recipe.yaml").write_text(text)
    assert advice in refusal("train", "recipe.yaml")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train recipe.yml", "did you mean recipe.yaml?"),
        ("eval .", "heldout eval --checkpoint ."),
        ("eval", "give a RECIPE"),
        ("eval recipe.yaml", "there are no weights to score"),
        ("eval --checkpoint nowhere", "nowhere is not a run's folder"),
        ("prepare recipe.yaml data.train=null validation={}", "nothing to tokenise"),
        ("report nowhere", "is this a run_dir?"),
        ("sync . optimizer.lr=1", "sync takes only logging overrides"),
    ],
)
def test_a_command_given_the_wrong_thing_says_what_it_wants(refusal, command, advice):
    assert advice in refusal(*command.split())


@pytest.mark.slow
def test_a_mistake_is_reported_once_and_not_once_per_rank(tmp_path):
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "heldout.trainer", "train", recipe, "optimizer.lr=fast"]
    done = subprocess.run([*launcher, *loopback, *job], capture_output=True, text=True)
    assert done.returncode != 0
    assert (done.stdout + done.stderr).count("optimizer.lr: expected a number") == 1
