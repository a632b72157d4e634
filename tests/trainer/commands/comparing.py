"""Tiny models to compare, and their comparison worked out with transformers and SciPy alone."""

import json
import math

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from scipy import stats

from heldout.data.tokens.tokenizer import load_tokenizer
from tests.runs import BOS, EOS
from tests.trainer.command import heldout
from tests.trainer.model.folders import write_model

SEQ_LEN = 16
GPT2 = {"vocab_size": 259, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}


def model_in(folder, noise=0, model_type="llama", template=None, **options):
    """A model with the byte tokenizer. Each `noise` gives other weights."""
    model = write_model(folder, model_type, **options)
    torch.manual_seed(noise)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    load_tokenizer("bytes").with_template(template).save(folder)
    return model


def bpe_model_in(folder, letters="abcde é"):
    """A GPT-2 whose tokenizer merges some letters, and drops all but `letters`. EOS is id 0."""
    model = write_model(folder, "gpt2", sizes=GPT2, bos_token_id=0, eos_token_id=0)
    merges = [("a", "b"), ("c", "d"), (" ", "e")]
    vocabulary = ["<end>", *letters, *map("".join, merges)]
    ids = {token: i for i, token in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    return model, lambda text: tokenizer.encode(text).ids


@torch.no_grad()
def target_nats(model, ids, seq_len=SEQ_LEN):
    """The loss on each token after the first, with each window in a forward pass of its own."""
    tokens = torch.tensor(ids)
    windows = zip(tokens[:-1].split(seq_len), tokens[1:].split(seq_len), strict=True)
    nats = [F.cross_entropy(model(x[None]).logits[0], y, reduction="none") for x, y in windows]
    return torch.cat(nats).double().numpy()


def byte_nats(model, documents, bos=BOS, eos=EOS, seq_len=SEQ_LEN):
    return [target_nats(model, [bos, *text.encode(), eos], seq_len) for text in documents]


def in_nats(a, b):
    """The numbers of a record, from the loss on each target of each document."""
    return _numbers("nats_per_token", [*map(sum, a)], [*map(sum, b)], [*map(len, a)])


def in_bits(a, b, texts):
    a, b = ([sum(nats) / math.log(2) for nats in model] for model in (a, b))
    return _numbers("bits_per_byte", a, b, [len(text.encode()) for text in texts])


def _numbers(unit, a, b, sizes):
    a, b, sizes, count = np.array(a), np.array(b), np.array(sizes), len(sizes)
    difference = (b - a).sum() / sizes.sum()
    stderr = np.std(b - a - difference * sizes, ddof=1) / math.sqrt(count) / sizes.mean()
    low, high = stats.t.interval(0.95, count - 1, difference, stderr)
    return {
        "unit": unit,
        "a": a.sum() / sizes.sum(),
        "b": b.sum() / sizes.sum(),
        "difference": difference,
        "difference_stderr": stderr,
        "difference_low": low,
        "difference_high": high,
        "documents": count,
        "size": int(sizes.sum()),
    }


def assert_has(record, expected):
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-5)


class Command:
    """Runs `heldout compare --json`. `said` is what it last wrote to stderr."""

    def __init__(self, capfd):
        self._capfd, self.said = capfd, ""

    def __call__(self, *arguments):
        """The records, by set."""
        status, out = self._run(arguments)
        assert status == 0, self.said
        return {record["set"]: record for record in map(json.loads, out.splitlines())}

    def refusal(self, *arguments):
        """The error, which must come before any model is scored."""
        assert self._run(arguments) == (1, "")
        assert "Scoring" not in self.said and "Traceback" not in self.said
        return self.said.partition("error: ")[2]

    def _run(self, arguments):
        self._capfd.readouterr()
        status = heldout("compare", *arguments, "--json")
        out, self.said = self._capfd.readouterr()
        return status, out
