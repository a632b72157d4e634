"""Times a multiple-choice task against lm-evaluation-harness, and generation against `generate`.

FILE has ARC's fields, and is both the questions and the few-shot examples. Only the answering is
timed on either side: not loading the model, and not building or tokenising the requests.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN = 2048
ARC = {
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "{{choices.text}}",
    "doc_to_target": "{{choices.label.index(answerKey)}}",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TimedModel(HFLM):  # type: ignore[misc]
    seconds = 0.0

    def _loglikelihood_tokens(self, requests: Any, **options: Any) -> Any:
        started = time.perf_counter()
        answers = super()._loglikelihood_tokens(requests, **options | {"disable_tqdm": True})
        self.seconds = time.perf_counter() - started
        return answers


def heldout(model: str, validation: dict[str, Any]) -> tuple[float, list[dict[str, Any]]]:
    recipe = {
        "model": {"from_pretrained": model},
        "data": {"seq_len": SEQ_LEN},
        "training": {"precision": "fp32"},
        "validation": validation,
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "recipe.yaml")).write_text(json.dumps(recipe))
        command = [sys.executable, "-m", "heldout.trainer", "eval", str(path), "--json"]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    records = [json.loads(line) for line in printed.splitlines()]
    return sum(record["seconds"] for record in records), records


def harness(model: str, file: Path, shots: int, limit: int | None, batch: int) -> tuple[float, Any]:
    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        **dict.fromkeys(("test_split", "fewshot_split"), "test"),
        "output_type": "multiple_choice",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        **ARC,
    }
    timed = TimedModel(model, batch_size=batch, dtype="float32", device=DEVICE, max_length=SEQ_LEN)
    results = lm_eval.simple_evaluate(
        timed,
        tasks=[task],
        num_fewshot=shots,
        limit=limit,
        task_manager=TaskManager(include_defaults=False),
    )
    return timed.seconds, results["results"]["arc"]


def time_choices(
    model: str, file: Path, shots: int, limit: int | None, trial: int | None, sizes: list[int]
) -> None:
    trials = {batch: harness(model, file, shots, trial or limit, batch) for batch in sizes}
    best = min(trials, key=lambda batch: trials[batch][0])
    theirs, metrics = harness(model, file, shots, limit, best) if trial else trials[best]
    task = {"path": str(file), "num_fewshot": shots, "limit": limit, **ARC}
    ours, records = heldout(model, {"tasks": {"arc": task}})
    print(f"{shots}-shot, {records[0]['documents']} questions: {theirs / ours:.2f}× as fast")
    print(f"  heldout {ours:.1f} s, the harness {theirs:.1f} s at batch {best}")
    print("  its trials:", ", ".join(f"{batch}: {s:.1f} s" for batch, (s, _) in trials.items()))
    for record in records:
        name = record["metric"]
        print(f"  {name}: {record['value']:.4f}, the harness {metrics[f'{name},none']:.4f}")


def time_generation(model: str, file: Path, batch: int, new_tokens: int) -> None:
    questions = [json.loads(line)["question"] for line in file.read_bytes().splitlines()[:batch]]
    prompts = [f"Question: {question}\nAnswer:" for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    loaded: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(DEVICE)
    loaded.to(DEVICE)
    started = time.perf_counter()
    generated = loaded.generate(**inputs, max_new_tokens=new_tokens, do_sample=False).cpu()
    theirs = time.perf_counter() - started
    texts = tokenizer.batch_decode(generated[:, -new_tokens:], skip_special_tokens=True)
    samples = {"prompts": prompts, "max_new_tokens": new_tokens, "apply_chat_template": False}
    ours, records = heldout(model, {"samples": samples})
    equal = sum(record["text"] == text for record, text in zip(records, texts, strict=True))
    print(f"{new_tokens} tokens for {batch} prompt(s): {theirs / ours:.2f}× as fast")
    print(f"  heldout {ours:.1f} s, generate {theirs:.1f} s; {equal} of the texts are equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--shots", type=int, nargs="*", default=[0, 5])
    parser.add_argument("--limit", type=int, help="score only the first questions")
    parser.add_argument("--trial", type=int, help="find the best batch on this many questions")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 16, 64], help="batches to try")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16], help="to generate at")
    given = parser.parse_args()
    for shots in given.shots:
        time_choices(given.model, given.file, shots, given.limit, given.trial, given.sizes)
    for batch in given.batches:
        time_generation(given.model, given.file, batch, new_tokens=64)


if __name__ == "__main__":
    main()
