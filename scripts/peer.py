"""Hugging Face Trainer, as the benchmark and the evidence script run it beside heldout.

peer.py train MODEL ROWS.npz [options]     prints `step N loss X` after each update
peer.py score MODEL SET.jsonl [options]    prints `scoring`, then `scored LOSS`, for each round
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class PrintSteps(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']}", flush=True)


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def settings(options, **more):
    return TrainingArguments(
        output_dir=tempfile.mkdtemp(dir=options.scratch),
        use_cpu=not torch.cuda.is_available(),
        bf16=options.precision == "bf16",
        torch_compile=options.compile,
        report_to=[],
        disable_tqdm=True,
        save_strategy="no",
        remove_unused_columns=False,
        **more,
    )


def train(model, options):
    """On heldout's own rows, whose positions make transformers mask across documents too."""
    rows = dict(np.load(options.data))
    columns = zip(rows["inputs"], rows["targets"], rows["positions"], strict=True)
    dataset = [
        {"input_ids": inputs, "labels": targets, "shift_labels": targets, "position_ids": positions}
        for inputs, targets, positions in columns
    ]
    arguments = settings(
        options,
        max_steps=len(dataset) // (options.batch * options.accumulate),
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        weight_decay=0.1,
        logging_steps=1,
    )
    InOrder(model, arguments, train_dataset=dataset, callbacks=[PrintSteps()]).train()
    if torch.cuda.is_available():
        print(f"device memory {torch.cuda.max_memory_allocated() / 1e9}", flush=True)


def score(model, options):
    """heldout's windows, one to a row, padded to the longest in the batch."""
    tokenizer = Tokenizer.from_file(str(Path(options.model, "tokenizer.json")))
    tokenizer.encode_special_tokens = True
    windows = []
    for line in Path(options.data).read_text(encoding="utf-8").splitlines():
        ids = tokenizer.encode(json.loads(line)["text"], add_special_tokens=False).ids
        ids = [model.config.bos_token_id, *ids, model.config.eos_token_id]
        windows += [
            ids[at : at + options.seq_len + 1] for at in range(0, len(ids) - 1, options.seq_len)
        ]
    if options.sort:
        windows.sort(key=len)

    def collate(batch):
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), True, -100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    arguments = settings(
        options, per_device_eval_batch_size=options.batch, prediction_loss_only=True
    )
    trainer = Trainer(model, arguments, eval_dataset=windows, data_collator=collate)
    for _ in range(options.rounds):
        print("scoring", flush=True)
        loss = trainer.evaluate()["eval_loss"]
        if trainer.is_world_process_zero():
            print(f"scored {loss}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["train", "score"])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--scratch", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--sort", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_cache=False
    )
    {"train": train, "score": score}[options.task](model, options)


if __name__ == "__main__":
    main()
