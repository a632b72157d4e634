"""The probe takes a shortcut only where it is exact, whatever the model calls itself."""

import pytest
import torch
from transformers import AutoConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama

from heldout.trainer import RunError
from heldout.trainer.model.hf.miniature import Skipped, miniature
from heldout.trainer.model.hf.model import LogitScaling, Shortcuts
from heldout.trainer.model.hf.probe import probe
from tests.runs import SIZES
from tests.trainer.model.folders import recent_transformers

pytestmark = pytest.mark.slow

PLAIN = LogitScaling(1.0, None)


def probed(family="llama", seq_len=16, **options):
    return probe(AutoConfig.for_model(family, **SIZES | options), False, seq_len)


def after(monkeypatch, owner, change):
    """Has `change(module, output)` alter what the class's `forward` returns."""
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", lambda m, *a, **k: change(m, forward(m, *a, **k)))


def test_a_plain_decoder_takes_every_shortcut_and_leaves_the_rng_alone():
    before = torch.get_rng_state()
    found = probed()
    assert found.shortcuts == Shortcuts(True, True, (), PLAIN, True)
    assert found.recomputes and not found.draws_random_numbers
    assert found.no_pp_reason is found.no_cp_reason is None
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0, "head_dim": 4}, (1.0, 30.0)),
        ("granite", {"logits_scaling": 6.0}, (1 / 6, None)),
        ("cohere", {"logit_scale": 0.0625}, (0.0625, None)),
    ],
)
def test_what_a_model_does_to_its_logits_is_measured(family, options, expected):
    assert probed(family, **options).shortcuts.logits == pytest.approx(expected, abs=1e-12)


def test_logits_that_are_changed_in_another_way_are_not_deferred(monkeypatch):
    def forbid_a_token(_, output):
        output.logits[..., -1] = -50
        return output

    after(monkeypatch, LlamaForCausalLM, forbid_a_token)
    assert probed().shortcuts == Shortcuts(True, True, (), None, True)


def test_a_part_that_reads_earlier_tokens_runs_on_each_document(monkeypatch):
    after(monkeypatch, llama.LlamaMLP, lambda _, output: output.cumsum(1))
    found = probed()
    assert found.shortcuts == Shortcuts(True, True, ("mlp (LlamaMLP)",), PLAIN, False)
    assert "mlp (LlamaMLP)" in found.no_cp_reason


def test_a_model_that_counts_from_the_start_of_the_row_is_not_packed(monkeypatch):
    after(monkeypatch, llama.LlamaMLP, lambda _, x: x * torch.arange(x.shape[1])[:, None].cos())
    found = probed()
    assert found.shortcuts == Shortcuts(True, False, (), PLAIN, False) and found.no_cp_reason


def test_a_model_that_reads_later_tokens_is_refused(monkeypatch):
    after(monkeypatch, llama.LlamaMLP, lambda _, output: output + output.mean(1, keepdim=True))
    with pytest.raises(RunError, match="depend on later tokens"):
        probed()


def test_a_layer_whose_second_run_differs_is_not_recomputed(monkeypatch):
    def count_calls(module, output):
        module.calls = getattr(module, "calls", 0) + torch.is_grad_enabled()
        return output * output.new_tensor(1 + module.calls)

    after(monkeypatch, llama.LlamaMLP, count_calls)
    assert not probed().recomputes


def test_attention_in_chunks_is_not_taken_for_a_window_however_long_they_are():
    options = {"head_dim": 4, "intermediate_size_mlp": 8, "attention_chunk_size": 8192}
    found = probed("llama4_text", num_hidden_layers=4, **options)
    assert not found.failure and not found.shortcuts.attention and not found.shortcuts.packing


@recent_transformers
def test_ties_that_padding_breaks_are_refused_only_if_rows_are_long_enough_for_them():
    assert not probed("doge", 2048, keep_window_size=2048).failure
    with pytest.raises(RunError, match="depend on later tokens"):
        probed("doge", 2049, keep_window_size=2048)


def test_dropout_is_seen():
    assert probed(attention_dropout=0.1).draws_random_numbers


def test_a_miniature_of_a_large_model_is_small():
    config = AutoConfig.for_model("qwen3_moe")  # 15B parameters
    lm = miniature(config, False)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in lm.parameters()}
    assert sum(storage.nbytes() for storage in storages.values()) < 50e6
    assert sum(not isinstance(layer, Skipped) for layer in lm.model.layers) == 2
