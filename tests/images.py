"""Tiny vision-language models with their processors, and conversations with images for them."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch

from tests.data.helpers import BYTES, real_templates, say, write_jsonl
from tests.trainer.model.folders import random_model

TEXT_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "initializer_range": 0.2,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _qwen3_5():
    """An image takes from 4 to 16 tokens, by its size. The settings are in the published form."""
    names = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    text = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    text |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    text["rope_parameters"] = rope | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
    ids = {"vision_start_token_id": 260, "vision_end_token_id": 261}
    ids |= {"image_token_id": 262, "video_token_id": 263}
    patches = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2, **_NORMALISED}
    patches |= {"size": {"shortest_edge": 256, "longest_edge": 1024}}
    patches |= {"processor_class": "Qwen3VLProcessor"}
    return {
        "specials": [f"<|{name}|>" for name in names],
        "named": {"eos_token": "<|im_end|>"},
        "template": "qwen3_5_nothink",
        "config": {"text_config": text, "vision_config": tower, **ids},
        "files": {
            "preprocessor_config": patches | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_preprocessor_config": patches
            | {"video_processor_type": "Qwen3VLVideoProcessor"},
        },
    }


def _gemma3():
    """An image takes 4 tokens."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    named["image_token"] = "<image_soft_token>"
    text = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    ids = {"boi_token_index": 260, "eoi_token_index": 261, "image_token_index": 262}
    pixels = {"image_processor_type": "Gemma3ImageProcessor", **_NORMALISED}
    return {
        "specials": ["<start_of_turn>", "<end_of_turn>", *named.values()],
        "named": {"extra_special_tokens": named, **named},
        "template": "gemma3",
        "config": {"text_config": text, "vision_config": _TOWER, "mm_tokens_per_image": 4, **ids},
        "files": {
            "preprocessor_config": pixels | {"size": {"height": 16, "width": 16}},
            "processor_config": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        },
    }


def _llava():
    """An image takes 16 tokens. Only the processor has a template, and it leaves BOS out."""
    pixels = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
    settings = {"processor_class": "LlavaProcessor", "patch_size": 4}
    settings |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = {"text_config": {"model_type": "llama"}, "image_token_index": 259}
    config |= {"vision_config": _TOWER | {"model_type": "clip_vision_model"}}
    return {
        "specials": ["</s>", "<image>"],
        "named": {"eos_token": "</s>"},
        "adds_bos": True,
        "config": config | {"vision_feature_layer": -1, "image_seq_length": 16},
        "files": {
            "preprocessor_config": pixels | {"crop_size": {"height": 16, "width": 16}},
            "processor_config": settings,
            "chat_template": {"chat_template": real_templates()["llava_next"]},
        },
    }


FAMILIES = {"qwen3_5": _qwen3_5, "gemma3": _gemma3, "llava": _llava}
VOCAB_SIZE = 272


def write_processor(folder: Path, family: str, **text_options):
    """Writes all of a model's folder but its weights, and returns its config."""
    from transformers import AutoConfig

    form = FAMILIES[family]()
    folder.mkdir(parents=True, exist_ok=True)
    definition = json.loads(BYTES.definition)
    # Two newlines are one token, so that an image's text can merge with what is beside it.
    definition["model"]["vocab"] |= {"<|bos|>": 256, "<|eos|>": 257}
    definition["model"]["vocab"] |= {token: 258 + i for i, token in enumerate(form["specials"])}
    definition["model"]["vocab"]["ĊĊ"] = 258 + len(form["specials"])
    definition["model"]["merges"] = [["Ċ", "Ċ"]]
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.add_special_tokens(form["specials"])
    if form.get("adds_bos"):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|bos|> $A", special_tokens=[("<|bos|>", 256)]
        )
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": "<|eos|>"} | form["named"]
    files = {"tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **named}}
    for name, content in (files | form["files"]).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    if "template" in form:
        template = real_templates()[form["template"]]
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")

    ids = {"bos_token_id": 256, "eos_token_id": backend.token_to_id(named["eos_token"])}
    text = TEXT_SIZES | {"vocab_size": VOCAB_SIZE, "pad_token_id": None, **ids}
    text |= form["config"]["text_config"] | text_options
    config = AutoConfig.for_model(family, **form["config"] | {"text_config": text})
    config.save_pretrained(folder)
    return config


def write_vision_model(folder: Path, family: str, **text_options):
    """Writes and returns a model that is random in every tensor. It has two layers, by default."""
    from transformers import AutoModelForImageTextToText

    config = write_processor(folder, family, **text_options)
    model = random_model(AutoModelForImageTextToText, config)
    model.save_pretrained(folder)
    return model


def reference_processor(folder: Path):
    """transformers' own processor, with pillow's resizing and with no part for video."""
    import transformers

    if not (folder / "video_preprocessor_config.json").exists():
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    class ForImages(transformers.Qwen3VLProcessor):  # The part for video needs torchvision.
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    return ForImages.from_pretrained(folder, backend="pil")


def reference_inputs(processor, messages, folder: Path) -> dict[str, torch.Tensor]:
    """What the processor gives for one of `write_conversations`' conversations, alone."""

    def parts(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [p | {"path": str(folder / p["path"])} if "path" in p else p for p in listed]

    messages = [message | {"content": parts(message["content"])} for message in messages]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **options))


def write_image(path: Path, seed: int, size: tuple[int, int] | None = None) -> Path:
    from PIL import Image

    random = np.random.default_rng(seed)
    height, width = size or random.integers(12, 30, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return path


def write_conversations(path: Path, count: int, seed: int = 0, images=(1, 2, 0)) -> list[list]:
    """Writes and returns conversations of under 96 tokens, with these counts of images in turn."""
    conversations = []
    for i in range(count):
        parts = [{"type": "text", "text": f"What is {i}?"}]
        for k in range(images[i % len(images)]):
            name = f"{path.stem}_images/{i}_{k}.png"
            write_image(path.parent / name, seed=10_000 * seed + 10 * i + k)
            parts.insert(2 * k, {"type": "image", "path": name})
        conversations.append([say("user", parts), say("assistant", f"It is {7 * i + seed}.")])
    write_jsonl(path, [{"messages": messages} for messages in conversations])
    return conversations
