"""The values that `tiny_models.py` gives to config keys: by name, and then by family."""

from typing import Any

VOCABULARY, HIDDEN, HEADS, HEAD, EXPERTS, WINDOW = 259, 32, 4, 8, 4, 5

_KEYS_BY_VALUE: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (
        HIDDEN,
        """hidden_size d_model n_embd emb_dim embed_dim embedding_dim word_embed_proj_dim lru_width
        out_hidden_size output_proj_dims projection_dim ple_embed_dim adapter_in_dim
        adapter_out_dim vision_output_dim projector_input_dim projector_output_dim output_channels
        mlp_dim ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels base_channels
        codebook_size hidden_size_global adapter_input_size""",
    ),
    (
        48,
        """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff
        dim_ff feed_forward_size dense_intermediate_size first_dense_intermediate_size
        intermediate_size_mlp mlp_only_intermediate_size""",
    ),
    (
        16,
        """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size router_hidden_size
        moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank embedding_size
        input_embedding_size output_embedding_size pronunciation_embed_dim shape_embed_dim
        pronunciation_vocab_size shape_vocab_size prompt_mid_dim mamba_d_head mamba_head_dim
        mamba_headdim index_head_dim indexer_head_dim""",
    ),
    (
        HEADS,
        """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads""",
    ),
    (2, "num_key_value_heads swa_num_key_value_heads kv_n_heads linear_num_key_heads"),
    (
        HEAD,
        """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim
        qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input query_pre_attn_scalar""",
    ),
    (
        4,
        """qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_dt_rank
        time_step_rank adapter_rank laurel_rank gated_norm_rank loop_gate_rank hc_lowrank d_rel
        chunk_size mamba_chunk_size""",
    ),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers"),
    (2, "n_groups o_groups encoder_layers num_encoder_layers num_decoder_layers"),
    (1, "depth num_blocks conf_num_hidden_layers max_window_layers num_global_layers"),
    (
        WINDOW,
        """sliding_window sliding_window_size window_size attention_window_size
        attention_chunk_size index_topk""",
    ),
    (64, "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings"),
    # A cap must be near the size of a tiny model's logits to change them.
    (2.0, "attn_logit_softcapping final_logit_softcapping logits_soft_cap output_logit_soft_cap"),
    (1.5, "embedding_multiplier logits_scaling"),
    (0.7, "residual_multiplier lm_head_multiplier logit_scale"),
    (0.3, "attention_multiplier"),
    (0.02, "init_std initializer_range"),
    (1e-3, "rms_norm_eps"),  # or the norm of a narrow head that is near zero magnifies rounding
    (56, "image_size"),
    (True, "is_decoder"),
]
# An indexer keeps its many heads. With few, scores tie at 0, and padding changes which ones win.
SIZES = {key: value for value, keys in _KEYS_BY_VALUE for key in keys.split()}
# A key that is None or 0 by default stays so, except for these.
WHERE_UNSET = {"is_decoder", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_INDEXED, _ROPE = "indexed_attention", {"rope_type": "default", "rope_theta": 1e4}


def _layers(*kinds: str, key: str = "layer_types") -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), key: list(kinds)}


_WINDOWED = {"sliding_window": WINDOW}
_HALF_WINDOWED = _layers(_FULL, _SLIDING) | _WINDOWED | {"use_sliding_window": True}
_SHARED_KEYS = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_GEMMA4 = {"global_head_dim": 2 * HEAD, "final_logit_softcapping": 2.0}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_ZAMBA = _layers("hybrid", _LINEAR, "hybrid", key="layers_block_type") | {"n_mamba_heads": 2}

# By `model_type`, which may be that of a config's part. Some defaults do not run at any size, and
# some leave out a kind of layer that the family's published models have.
OVERRIDES: dict[str, dict[str, Any]] = {
    "axk2": {"index_n_heads": 32},
    "bailing_hybrid": {"linear_head_dim": 16, "rms_norm_eps": 1e-2},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "cohere_compass_text": _layers(_SLIDING, _FULL)
    | {"rope_parameters": {_SLIDING: _ROPE | {"mrope_section": [1, 1, 2]}, _FULL: None}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 1.0},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": HIDDEN, "moe_top_k": 2}
        | {"moe_loss_weight": 0.0},
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "doge": {"keep_window_size": WINDOW},
    "dory": _layers(_SLIDING, _FULL, _SLIDING)
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 12, "swa_head_dim": 12, "swa_qk_nope_head_dim": HEAD}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_v_head_dim": HEAD}
    | {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16},
    "emu3": {"vocabulary_map": {"<image>": 258, "<|extra_200|>": 2, "<|visual token 000000|>": 3}},
    "emu3_vqgan": {"channel_multiplier": [1, 1], "num_res_blocks": 1, "attn_resolutions": []},
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS
    | _GEMMA4
    | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
    | {"moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "hrm_text": {"num_layers_per_stack": 2, "num_hidden_layers": 16, "embedding_scale": 2.0},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "hy_v4": {"index_n_heads": 32},
    "inkling2_loop_text": _layers("hybrid_sliding", "hybrid", "hybrid_sliding")
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1": {"mlp_only_layers": [0]},
    "kolibri1_1": _layers(_SLIDING, _INDEXED, _INDEXED)
    | {"head_dim": 16, "index_num_heads": 2, "index_pool_size": 8, "index_compression": 2}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1, "mlp_only_layers": [0]},
    "laguna": _layers(_FULL, _SLIDING),
    "lfm2": _layers("conv", _FULL),
    "lfm2_moe": _layers("conv", _FULL),
    "longcat_flash": {"zero_expert_num": 2, "num_hidden_layers": 4},
    "mamba2": {"head_dim": 16},
    "mellum": _layers(_SLIDING, _FULL),
    "minicpm3": {"dim_model_base": 2 * HIDDEN, "scale_emb": 2},
    "minimax_m3_vl_text": _layers(_FULL, _INDEXED)
    | {"mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2}
    | {"index_block_size": 2, "index_topk_blocks": 3},
    "ministral": {"head_dim": HEAD},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "phi3": _WINDOWED,
    "qwen2": _HALF_WINDOWED,
    "qwen4_exp_text": _INDEXER | {"ple_layer_ids": [1], "ngram_vocab_size_base": 64},
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "starcoder2": _WINDOWED,
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"num_key_value_heads": HEADS},
    "zaya": {"num_experts_per_tok": 1},
}

# These magnify rounding to near the tolerance, unless their weights are perturbed less.
PERTURBATION = {"dory": 0.1, "gemma3n_text": 0.3, "gemma4": 0.15, "gemma4_text": 0.15}

_DRAFTS = "drafts from another model's hidden states, and does not run on tokens alone"
NOT_TESTED = {
    "gemma3n": "its vision tower needs timm; `gemma3n_text` is its language model",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "musicgen": "predicts several streams of audio codes, not text",
    "musicgen_melody": "predicts several streams of audio codes, not text",
}
