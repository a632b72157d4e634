import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from heldout.data.config import DataConfig, Source


@pytest.mark.parametrize("spelling", ["a.txt", Path("a.txt"), ["a.txt"], {"path": "a.txt"}])
def test_every_spelling_of_a_lone_source_is_named_train(spelling):
    assert DataConfig(seq_len=8, train=spelling).train == {"train": Source(path=("a.txt",))}


def test_a_dumped_blend_reads_back_equal():
    train = {
        "web": {"path": ["a.csv", "b.csv"], "weight": 3, "delimiter": ";", "quoted": False},
        "pairs": {"path": "c", "format": "jsonl", "weight": 0.5, "chat_template": False},
        "joined": {"path": "d", "weight": 1, "text_field": ["a", "b"], "special_tokens": True},
    }
    config = DataConfig(seq_len=8, train=train, cache_dir="cache")
    assert list(config.train) == ["web", "pairs", "joined"]
    assert DataConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ({}, "at least one source"),
        ([], "at least 1 item"),
        ({"text_field": "body"}, "has no path"),
        ({"path": "a", "split_by": "domain"}, "validation sets only"),
        ({"path": "a", "text_field": "t", "chat_template": "x"}, "do not go together"),
        ({"path": "a", "format": "text", "dtype": "uint16"}, "dtype does not apply"),
        ({"path": "a", "format": "tokens", "special_tokens": True}, "does not apply"),
        ({"path": "a", "prompt_field": []}, "at least 1 item"),
        ({"path": "a", "txt_field": "t"}, "Extra inputs"),
        ({"a": {"path": "a", "weight": 1}, "b": "b"}, "no weight for b"),
        ({"a": {"path": "a", "weight": -1}}, "greater than or equal to 0"),
        ({"a": {"path": "a", "weight": 0}}, "every weight is 0 after step 0"),
        ({"a": {"path": "a", "weight": {0: 1, 5: 0}}}, "every weight is 0 after step 5"),
        ({"a": {"path": "a", "weight": {5: 1}}}, "begins at step 0"),
        ({"a": {"path": "a", "weight": {"0": 1, "5": 1, "05": 2}}}, "one step twice"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(train, cause):
    with pytest.raises(ValidationError, match=cause):
        DataConfig(seq_len=8, train=train)


def test_reading_the_config_imports_nothing_heavy():
    heavy = "{'numpy', 'pyarrow', 'tokenizers', 'torch'}"
    code = f"import sys, heldout.data.config; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("settings", [{"do_resize": "false"}, {"size": {"longest_edge": "512"}}])
def test_a_quoted_setting_of_the_image_processor_is_refused(settings):
    with pytest.raises(ValueError, match="without its quotes"):
        DataConfig(seq_len=8, image_processor=settings)
