"""The references for tasks: the real harness on a transformers model, and a plain answering loop.

folder = tiny_model(tmp_path / "model")
result = run_harness(folder, file_task(path, output_type="multiple_choice", ...), seq_len=64)
result.metrics["acc_norm"], result.stderrs["acc_norm"], result.likelihoods, result.texts
"""

import copy
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import tokenizers
import torch

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer.inference.requests import Likelihood
from heldout.trainer.tasks.task import Prompting

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_WORDS = "the cat dog sat ran on a mat red blue green one two three is not yes no Q: A: user"


class HarnessResult(NamedTuple):
    """Metrics have our names, as in `acc`, `exact_match,strict` and `SUBTASK/acc`."""

    metrics: dict[str, float]
    stderrs: dict[str, float | None]
    likelihoods: list[tuple[float, bool]]  # of each request, in order; none for rolling tasks
    texts: list[str]  # each generated answer, before any filter
    per_question: dict[str, list]
    pairs: list[tuple[list[int], list[int]]]  # each context and continuation, before it is cut
    prompts: list[list[int]]  # what `generate` was given, in the harness's order


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def quiz(count=8):
    """Questions with `q`, three `options` of unequal lengths, a `label` and its text as `a`."""
    words = _WORDS.split()
    records = []
    for n in range(count):
        options = [" ".join(words[(n + k * 5) % 17 :][: k + 1]) for k in range(3)]
        question = f"{' '.join(words[n % 11 :][: 2 + n % 4])} {n}?"
        records.append({"q": question, "options": options, "label": n % 3, "a": options[n % 3]})
    return records


def tiny_model(folder, *, adds_bos=False, chat_template=CHAT_TEMPLATE):
    """Saves a random Llama, with a byte-level BPE whose words take the space before them."""
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|bos|>", "<|end|>", "<|start|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_WORDS, f" {_WORDS}\n\n"], trainer)
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|bos|> $A", special_tokens=[("<|bos|>", 0)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=chat_template,
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,  # so that context matters
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def prompting_of(folder, seq_len):
    tokenizer = load_tokenizer(str(folder))
    config = json.loads((Path(folder) / "config.json").read_text())
    adds_bos = tokenizer.tokens_around_text == [tokenizer.bos_id]
    return Prompting(tokenizer, seq_len, config["vocab_size"], adds_bos, (tokenizer.eos_id,), 0)


def file_task(path, **keys):
    """The harness's config for a JSONL file, which is both its test and its few-shot split."""
    return {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(path)},
            "cache_dir": str(Path(path).parent / "datasets-cache"),
        },
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "multiple_choice" if "doc_to_choice" in keys else "generate_until",
        **keys,
    }


def run_harness(folder, task, *, seq_len, model_args=None, include_path=None, **options):
    """Runs `simple_evaluate` in fp32, one request at a time. It reseeds the global generators.

    `task` is a config, a YAML, or a name in `include_path`. `options` are `simple_evaluate`'s, such
    as `limit` and `apply_chat_template`, and `model_args` are `HFLM`'s.
    """
    import datasets
    import lm_eval.evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    pairs, prompts = [], []

    class Watched(HFLM):
        def _loglikelihood_tokens(self, requests, **kwargs):
            pairs.extend((context, tokens) for _, context, tokens in requests)
            return super()._loglikelihood_tokens(requests, **kwargs)

        def _model_generate(self, context, **kwargs):
            prompts.extend(context.tolist())
            return super()._model_generate(context, **kwargs)

    model = Watched(
        str(folder), device="cpu", dtype="float32", max_length=seq_len, **(model_args or {})
    )
    with (
        mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, create=True),
        mock.patch.object(lm_eval.evaluator, "add_env_info"),  # takes seconds
        # The bootstrap of a metric that is no mean would start a pool of processes.
        mock.patch("lm_eval.api.metrics.bootstrap_stderr", return_value="N/A"),
    ):
        output = lm_eval.evaluator.simple_evaluate(
            model,
            tasks=[copy.deepcopy(task) if isinstance(task, dict) else str(task)],
            task_manager=TaskManager(include_path=include_path, include_defaults=False),
            **options,
        )
    return HarnessResult(*_results(output), pairs, prompts)


def _results(output):
    members = {name for names in output.get("group_subtasks", {}).values() for name in names}
    tops = [name for name in output["results"] if name not in members]

    def our_name(task, key):
        return ("" if [task] == tops else f"{task.split('::')[-1]}/") + key.removesuffix(",none")

    metrics, stderrs, likelihoods, texts, per_question = {}, {}, [], [], {}
    for task, results in output["results"].items():
        for key, value in results.items():
            if "," in key and "_stderr," not in key:
                stderr = results[key.replace(",", "_stderr,", 1)]
                metrics[our_name(task, key)] = float(value)
                stderrs[our_name(task, key)] = None if stderr == "N/A" else float(stderr)
    for task, samples in output["samples"].items():
        for sample in samples:
            for metric in sample["metrics"]:
                name = our_name(task, f"{metric},{sample['filter']}")
                per_question.setdefault(name, []).append(sample[metric])
            if sample["filter"] == samples[0]["filter"]:
                responses = [each[0] for each in sample["resps"]]
                likelihoods += [each for each in responses if isinstance(each, tuple)]
                texts += [each for each in responses if isinstance(each, str)]
    return metrics, stderrs, likelihoods, texts, per_question


@torch.no_grad()
def answer_plainly(folder, task, prompting):
    """Answers a task's requests one by one, greedily and with no cache, as `task.grade` takes."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def log_probabilities(tokens):
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    likelihoods, answers = [], []
    for request in task.continuations:
        targets = request.tokens.tolist()
        scores = log_probabilities(request.context.tolist() + targets[:-1])[-len(targets) :]
        total = scores[range(len(targets)), targets].sum().item()
        likelihoods.append(Likelihood(total, scores.argmax(-1).tolist() == targets))
    for prompt in task.prompts:
        new = []
        while len(new) < prompt.max_new_tokens:
            new.append(int(log_probabilities(prompt.tokens.tolist() + new)[-1].argmax()))
            text = prompting.decode(new)
            if new[-1] in prompt.stop_ids or any(stop in text for stop in prompt.stop_texts):
                break
        answers.append(new)
    return likelihoods, answers
