"""Tiny Hugging Face folders, and the scoring rule worked out with transformers alone."""

import json
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer.commands.export import export
from tests.runs import BOS, EOS, SIZES, texts, tiny

# Earlier versions publish other plans and routers for a few families, or run them otherwise.
recent_transformers = pytest.mark.skipif(
    int(version("transformers").split(".")[1]) < 27, reason="needs transformers 5.27"
)


def random_model(auto_class, config):
    """Random in every tensor, so that no norm or bias can be mistaken for another."""
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def write_model(folder, model_type, shard="1GB", sizes=SIZES, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **(sizes | ids | options))
    model = random_model(AutoModelForCausalLM, config)
    model.save_pretrained(folder, max_shard_size=shard)
    load_tokenizer("bytes").save(folder)
    return model


def edit_config(folder, **changes):
    """A key set to `...` is removed."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def starting_from(folder, model=None, **changes):
    values = tiny(folder.parent, counts=(7,), **changes)
    del values["data"]["tokenizer"]
    return values | {"model": {"from_pretrained": str(folder), **(model or {})}}


def exported(run_dir, out, step=None, best=False, dtype=None, trusted=False):
    from transformers import AutoModelForCausalLM

    export(run_dir, out, step, best, dtype, trusted)
    model, report = AutoModelForCausalLM.from_pretrained(
        out, dtype="auto", output_loading_info=True, trust_remote_code=trusted
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def loss_on_set_a(model, seq_len=16, tokenizer=None):
    """Each window in a forward pass of its own."""
    nats = []
    for text in texts(7, seed="a"):
        ids = tokenizer(text).input_ids if tokenizer else [BOS, *text.encode()]
        tokens = torch.tensor([*ids, EOS])
        for x, y in zip(tokens[:-1].split(seq_len), tokens[1:].split(seq_len), strict=True):
            nats.append(F.cross_entropy(model(x[None]).logits[0], y, reduction="none"))
    return pytest.approx(torch.cat(nats).double().mean().item(), abs=1e-5)
