"""TRL's SFTTrainer, as `benchmark_lora.py` runs it beside heldout: one epoch of LoRA on chats.

Prints `step N loss X targets T` after each update. SETTINGS is JSON, with `SFTConfig`'s keys.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer


class CountingTrainer(SFTTrainer):
    targets = 0

    def training_step(self, model, inputs, *args, **kwargs):
        self.targets += int((inputs["labels"][:, 1:] != -100).sum())
        return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs, *args, **kwargs):
        if "loss" in logs:
            step = self.state.global_step
            print(f"\nstep {step} loss {logs['loss']} targets {self.targets}", flush=True)
        self.targets = 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "tokenizer", "chats"):
        parser.add_argument(name)
    parser.add_argument("settings", type=json.loads)
    options = parser.parse_args()
    lines = Path(options.chats).read_text(encoding="utf-8").splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    # In this form TRL trains on the reply alone, as heldout does, whatever the template.
    dataset = Dataset.from_list([{"prompt": c[:-1], "completion": c[-1:]} for c in chats])
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            num_train_epochs=1,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            save_strategy="no",
            **options.settings,
        )
        CountingTrainer(
            options.model,
            config,
            train_dataset=dataset,
            processing_class=AutoTokenizer.from_pretrained(options.tokenizer),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        ).train()


if __name__ == "__main__":
    main()
