"""Tasks for tiny runs, and what transformers makes of them.

A tiny run trains on the letters a to e. Each question has one choice in those letters and two in
capitals, so training raises the accuracy of `rising` and lowers that of `falling`.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.runs import BOS, EOS, changed, tiny
from tests.trainer.command import heldout

CHOICES = {"doc_to_text": "{{q}}?", "doc_to_choice": "{{options}}", "doc_to_target": "{{label}}"}
PROMPTS = ["abc", "<b>dé"]


def questions(count, rising, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        options = ["".join(rng.choices(letters, k=4)) for letters in ("abcde", "VWX", "YZ")]
        right = options[0 if rising else 2]
        rng.shuffle(options)
        text = "".join(rng.choices("abcde", k=rng.randint(2, 9)))
        rows.append({"q": text, "options": options, "label": options.index(right)})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def quiz(folder, name, **keys):
    rows = questions(23, rising=name != "falling", seed=name)
    return {"path": write_rows(Path(folder, f"{name}.jsonl"), rows), **CHOICES, **keys}


def echo(folder, **keys):
    rows = [{"q": text, "a": " " + text} for text in ("a", "bb", "ccc", "dada", "e e e")]
    return {
        "path": write_rows(Path(folder, "echo.jsonl"), rows),
        "doc_to_text": "{{q}} =",
        "doc_to_target": "{{a}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5},
        **keys,
    }


def with_tasks(folder, tasks=None, **changes):
    """A tiny run with the set `a` and `tasks`: by default `rising`, `echo` and samples."""
    values = tiny(folder, counts=(5,), data={"seq_len": 32}, optimizer={"lr": 3e-2})
    default = {
        "tasks": {"rising": quiz(folder, "rising"), "echo": echo(folder)},
        "samples": {"prompts": PROMPTS, "max_new_tokens": 6},
    }
    return changed(changed(values, validation={"tasks": tasks} if tasks else default), **changes)


def exported(values, step):
    folder = Path(values["run_dir"]).parent / f"export-{step}"
    if not folder.exists():
        assert heldout("export", values["run_dir"], folder, "--step", step) == 0
    return folder


def model_at(values, step):
    return AutoModelForCausalLM.from_pretrained(exported(values, step), dtype=torch.float32)


@torch.no_grad()
def correct(model, path):
    """Whether each question's most likely choice is the right one."""
    found = []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        context, likelihoods = [BOS, *f"{row['q']}?".encode()], []
        for option in row["options"]:
            ids = torch.tensor([*context, *f" {option}".encode()])
            each = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            likelihoods.append(each[len(context) - 1 :].sum().item())
        found.append(np.argmax(likelihoods) == row["label"])
    return np.array(found, float)


def greedy(model, prompt, count):
    ids = torch.tensor([[BOS, *prompt.encode()]])
    new = model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()
    return bytes(token for token in new if token < min(BOS, EOS)).decode(errors="replace")
