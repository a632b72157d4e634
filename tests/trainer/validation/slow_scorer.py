"""The scoring rule with nothing clever in it: transformers, one window at a time, plain floats."""

import math
import statistics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.runs import BOS, EOS, SIZES


def save_llama(folder):
    """Its pad id is its EOS, which must not hide the EOS targets."""
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, bos_token_id=BOS, eos_token_id=EOS, pad_token_id=EOS)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def windows(text, seq_len):
    ids = [BOS, *text.encode(), EOS]
    return [ids[start : start + seq_len + 1] for start in range(0, len(ids) - 1, seq_len)]


def losses(model, text, seq_len):
    """The loss of each of a document's targets."""
    found = []
    for window in windows(text, seq_len):
        with torch.no_grad():
            table = model(torch.tensor([window[:-1]])).logits[0].double().log_softmax(-1)
        found += [-table[place, token].item() for place, token in enumerate(window[1:])]
    return found


def ratio(sums, counts):
    """Total over total, and its standard error by the delta method."""
    value = sum(sums) / sum(counts)
    if len(sums) == 1:
        return value, None
    residuals = [total - value * count for total, count in zip(sums, counts, strict=True)]
    return value, statistics.stdev(residuals) / math.sqrt(len(sums)) / statistics.mean(counts)


def expected(model, texts, seq_len, baseline=None):
    """The fields of a whole set's record. With a `baseline` model, the paired ones too."""
    documents = [losses(model, text, seq_len) for text in texts]
    sums, counts = list(map(sum, documents)), list(map(len, documents))
    loss, stderr = ratio(sums, counts)
    bits = sum(sum(document[:-1]) for document in documents) * math.log2(math.e)
    fields = {
        "loss": loss,
        "stderr": stderr,
        "bits_per_byte": bits / len("".join(texts).encode()),
        "documents": len(texts),
        "tokens": sum(counts),
    }
    if baseline is not None:
        before = [sum(losses(baseline, text, seq_len)) for text in texts]
        changes = [now - then for now, then in zip(sums, before, strict=True)]
        fields["delta"], fields["delta_stderr"] = ratio(changes, counts)
    return fields
