"""Reading a transformers model's weights in blocks, against what `from_pretrained` loads."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from heldout.trainer import RunError
from heldout.trainer.model.base import BaseFinder
from heldout.trainer.model.saved import WeightSource
from heldout.trainer.model.weights import Weights
from tests.runs import SIZES
from tests.trainer.model.folders import edit_config, random_model, write_model
from tests.trainer.model.test_pretrained import edit_weights

pytestmark = pytest.mark.slow
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4, "first_k_dense_replace": 1}
LATENT |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "gemma3_text": {"head_dim": 4},
    "phi3": {},
    "mamba": {},
    "mixtral": {"num_local_experts": 12},  # so that expert 10 could be sorted before expert 2
    "qwen3_moe": EXPERTS,
    "granitemoe": {},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 4},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 8, **LATENT},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 16, "num_position_embeddings": 4, "patch_size": 2}
VISION_FAMILIES = {
    "gemma3": ({"head_dim": 4}, TOWER | {"image_size": 32, "patch_size": 2}),
    "qwen3_vl_moe": (EXPERTS, QWEN_TOWER | {"deepstack_visual_indexes": []}),
    "qwen3_5": ({"layer_types": ["full_attention"] * 2, "head_dim": 32}, QWEN_TOWER),
}


def write_family(folder, family):
    if family in FAMILIES:
        return write_model(folder, family, **FAMILIES[family])
    from transformers import AutoConfig, AutoModelForImageTextToText

    from heldout.data.tokens.tokenizer import load_tokenizer

    text, vision = VISION_FAMILIES[family]
    text = SIZES | text | {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    model = random_model(AutoModelForImageTextToText, config)
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return model


def reader(folder, config=None, **source):
    from transformers import AutoConfig

    config = config or AutoConfig.from_pretrained(folder)
    size = config.get_text_config().vocab_size
    source = WeightSource(pretrained=str(folder), vocab_size=size, **source)
    return Weights(BaseFinder(), False).of_transformers(source, config)


def assert_reads(read, model):
    """Every tensor: whole, by rows, by columns, and the empty block of a rank that has none."""
    for name, expected in model.state_dict().items():
        for block in [(), (slice(1, 3),), (slice(None), slice(1, 4)), (slice(0, 0),)]:
            if len(block) <= expected.ndim:
                value = read(f"lm.{name}")[block].to(expected.dtype)
                torch.testing.assert_close(value, expected[block], rtol=0, atol=0, msg=name)


def loaded(model, folder, **options):
    return type(model).from_pretrained(folder, dtype=torch.float32, **options)


@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_each_block_is_what_from_pretrained_loads(tmp_path, family):
    model = write_family(tmp_path, family)
    assert_reads(read := reader(tmp_path), loaded(model, tmp_path))
    computed = dict(model.named_buffers()).keys() - model.state_dict().keys()
    assert not any(read(f"lm.{name}") for name in computed)


@pytest.mark.parametrize(
    "form", ["bfloat16", "float16", "sharded", "fused", "pickle", "old pickle"]
)
def test_files_may_have_any_form_that_transformers_reads(tmp_path, form):
    model = write_family(tmp_path, "mixtral")
    (tmp_path / "model.safetensors").unlink()
    if "pickle" in form:
        path, is_zip = tmp_path / "pytorch_model.bin", form == "pickle"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=is_zip)
    else:
        model.to(getattr(torch, form, torch.float32)).save_pretrained(
            tmp_path, max_shard_size=3000, save_original_format=form != "fused"
        )
    assert_reads(reader(tmp_path), model.float())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    model = write_family(tmp_path, "gpt2")
    if name.endswith("bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(RunError, match=f"{name} is a damaged"):
        reader(tmp_path)


def test_the_files_of_a_bare_model_lack_its_prefix(tmp_path):
    model = write_family(tmp_path, "gpt2")
    model.transformer.save_pretrained(tmp_path)
    assert "wte.weight" in load_file(tmp_path / "model.safetensors")
    assert_reads(reader(tmp_path), model)


def test_a_text_model_is_read_from_a_vision_language_models_files(tmp_path):
    from transformers import AutoModelForCausalLM

    config = write_family(tmp_path, "qwen3_5").config.get_text_config()
    assert_reads(reader(tmp_path, config), AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_tied_weight_may_be_stored_under_either_name_or_both_but_not_as_two(tmp_path):
    model, embedding, head = (
        write_family(tmp_path, "gpt2"),
        "transformer.wte.weight",
        "lm_head.weight",
    )
    edit_weights(tmp_path, lambda w: w.update({head: w.pop(embedding)}))
    assert_reads(reader(tmp_path), model)
    edit_weights(tmp_path, lambda w: w.update({embedding: w[head].clone()}))
    assert_reads(reader(tmp_path), model)
    edit_weights(tmp_path, lambda w: w.update({embedding: w[head] + 1}))
    with pytest.raises(RunError, match="tie_word_embeddings: false"):
        reader(tmp_path)


def test_a_table_that_files_may_omit_is_computed(tmp_path):
    sizes = {"vocab_size": 259, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8}
    model = write_model(tmp_path, "marian", sizes=sizes, decoder_vocab_size=259)
    name = "model.decoder.embed_positions.weight"
    edit_weights(tmp_path, lambda w: w.pop(name, None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model), "_keys_to_ignore_on_load_missing", ["embed_positions"])
        assert_reads(reader(tmp_path), loaded(model, tmp_path))


@pytest.mark.parametrize("lost", [["3.w2"], ["3.w1"], ["3.w1", "3.w3"]])
def test_a_lost_expert_is_refused(tmp_path, lost):
    write_family(tmp_path, "mixtral")
    experts = "model.layers.1.block_sparse_moe.experts"
    edit_weights(tmp_path, lambda w: [w.pop(f"{experts}.{name}.weight") for name in lost])
    with pytest.raises(RunError, match=r"has mismatched tensors: .*layers\.1\.mlp\.experts"):
        reader(tmp_path)


def test_added_tokens_get_the_mean_row_and_the_mean_bias(tmp_path):
    model = write_model(tmp_path, "phi")
    read = reader(tmp_path, new_rows=(258, 261))
    for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        known = model.state_dict()[name][: 259 if name.endswith("bias") else 258]
        expected = torch.stack([*known, *[known.mean(0)] * (261 - len(known))])
        for block in (slice(None), slice(0, 130), slice(130, 261)):
            torch.testing.assert_close(read(f"lm.{name}")[(block,)], expected[block])


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not any(value.alias_info for value in func._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("family", ["mixtral", "qwen3_vl_moe"])
def test_reading_a_quarter_of_a_weight_never_makes_the_whole_of_it(tmp_path, family):
    model = write_family(tmp_path, family)
    read = reader(tmp_path)
    for name, weight in model.named_parameters():
        if weight.ndim == 3 or "embed_tokens" in name:
            for dim in (0, 1):
                block = (*[slice(None)] * dim, slice(weight.shape[dim] // 4))
                with LargestAllocation() as reading:
                    value = read(f"lm.{name}")[block].clone()
                assert reading.elements == value.numel(), name


def write_mxfp4(folder):
    """A gpt-oss whose experts are random codes and scales."""
    sizes = SIZES | {"hidden_size": 32, "intermediate_size": 64}
    model = write_model(folder, "gpt_oss", sizes=sizes, **FAMILIES["gpt_oss"])

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            shape = experts, outputs, inputs // 32
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)

    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


def test_mxfp4_experts_are_dequantized(tmp_path):
    model, stored = write_mxfp4(tmp_path), load_file(tmp_path / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.state_dict().items():
        if (blocks := stored.get(f"{name}_blocks")) is not None:
            codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
            scales = 2.0 ** (stored[f"{name}_scales"][..., None] - 127.0)
            weight.copy_((torch.cat([magnitudes, -magnitudes])[codes] * scales).flatten(-2).mT)
    assert_reads(reader(tmp_path), model)


@pytest.mark.parametrize("tile", [[4, 6], None])
def test_fp8_weights_are_dequantized_with_a_scale_for_each_tile_or_matrix(tmp_path, tile):
    model = write_family(quantized := tmp_path / "fp8", "qwen3_moe")
    write_family(plain := tmp_path / "plain", "qwen3_moe")
    expected = {}

    def quantize(weights):
        for name in [name for name in weights if name.endswith("proj.weight")]:
            weights[name] = codes = weights[name].to(torch.float8_e4m3fn)
            rows, columns = codes.shape
            scales = torch.rand(-(-rows // 4), -(-columns // 6)) if tile else torch.rand(())
            each = torch.kron(scales, torch.ones(4, 6))[:rows, :columns] if tile else scales
            weights[f"{name}_scale_inv"], expected[name] = scales, codes.float() * each

    edit_weights(quantized, quantize)
    edit_config(quantized, quantization_config={"quant_method": "fp8", "weight_block_size": tile})
    edit_weights(plain, lambda weights: weights.update(expected))
    assert_reads(reader(quantized), loaded(model, plain))

    edit_weights(quantized, lambda w: w.pop("model.layers.0.self_attn.q_proj.weight_scale_inv"))
    with pytest.raises(RunError, match=r"q_proj\.weight of .* has no scale_inv"):
        reader(quantized)


def test_another_quantization_is_refused_by_name(tmp_path):
    write_family(tmp_path, "gpt2")
    edit_config(tmp_path, quantization_config={"quant_method": "awq"})
    with pytest.raises(RunError, match="is quantized with awq"):
        reader(tmp_path)
