import subprocess
import sys

import pytest
import transformers

from heldout.trainer.errors import RunError
from heldout.trainer.inference.requests import Decoding
from heldout.trainer.tasks.config import SamplePrompts
from heldout.trainer.tasks.samples import open_samples
from tests.trainer.tasks.harness import prompting_of
from tests.trainer.tasks.opened import BOS, BYTES, EOS, bytes_with

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be red."}
USER = {"role": "user", "content": "the cat"}
BEGUN = {"role": "assistant", "content": "It is "}


def samples(prompting=BYTES, **keys):
    return open_samples(SamplePrompts.model_validate(keys), prompting)


@pytest.mark.parametrize(
    ("adds_bos", "keys", "start"),
    [
        (False, {}, []),
        (True, {}, [BOS]),
        (True, {"add_bos_token": False}, []),
        (False, {"add_bos_token": True}, [BOS]),
    ],
)
def test_without_a_template_the_text_is_the_prompt(adds_bos, keys, start):
    (sample,) = samples(bytes_with(adds_bos=adds_bos), prompts="Hi", max_new_tokens=5, **keys)
    request = sample.request
    assert (sample.text, request.tokens.tolist()) == ("Hi", [*start, 72, 105])
    assert (request.max_new_tokens, request.stop_ids, request.decoding) == (5, (EOS,), Decoding())


@pytest.mark.parametrize("prompt", ["the cat", [SYSTEM, USER], [USER, BEGUN]])
def test_the_chat_template_is_applied_as_transformers_does(model_with_bos, prompt):
    messages = [USER] if isinstance(prompt, str) else prompt
    theirs = transformers.AutoTokenizer.from_pretrained(model_with_bos).apply_chat_template(
        messages,
        add_generation_prompt=BEGUN not in messages,
        continue_final_message=BEGUN in messages,
    )
    (sample,) = samples(prompting_of(model_with_bos, 200), prompts=[prompt])
    assert sample.request.tokens.tolist() == theirs["input_ids"]


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"apply_chat_template": False}, "Hi"),
        ({"chat_template": False}, "Hi"),
        ({"chat_template": "[{{ messages[0].content }}]"}, "[Hi]"),
    ],
)
def test_the_template_can_be_turned_off_or_replaced(model, keys, text):
    prompting = prompting_of(model, 200)
    assert prompting.decode(samples(prompting, prompts="Hi", **keys)[0].request.tokens) == text


def test_a_conversation_is_shown_with_its_roles(model):
    (sample,) = samples(prompting_of(model, 200), prompts=[[SYSTEM, USER]])
    assert sample.text == "system: Be red.\nuser: the cat"


def test_an_answer_ends_before_its_stop_token_or_text_and_keeps_other_special_tokens():
    (sample,) = samples(prompts="Hi", until=["\n\n", "END"])
    assert sample.request.stop_texts == ("\n\n", "END")
    assert sample.answer([*b" a\n", BOS, EOS]) == " a\n<|bos|>"
    assert sample.answer(list(b"a END b\n\n")) == "a "
    assert sample.answer([]) == ""


def test_a_sampled_prompt_has_its_own_seed_wherever_it_stands():
    keys = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    first, second = samples(prompts=["a", "b"], **keys)
    assert first.request.decoding == Decoding(**keys)
    assert first.request.seed != second.request.seed
    assert samples(prompts="b", **keys)[0].fingerprint == second.fingerprint
    assert samples(bytes_with(seed=1), prompts="b", **keys)[0].fingerprint != second.fingerprint


def test_a_fingerprint_follows_the_request_but_not_an_unused_seed():
    changes = [{}, {"prompts": "b"}, {"max_new_tokens": 3}, {"until": "."}, {"temperature": 1}]
    found = [samples(**{"prompts": "a"} | change)[0].fingerprint for change in changes]
    assert len(set(found)) == len(changes)
    assert samples(bytes_with(seed=1), prompts="a")[0].fingerprint == found[0]


def test_a_prompt_and_its_answer_may_just_fill_seq_len():
    assert len(samples(bytes_with(seq_len=8), prompts="abc", max_new_tokens=5)) == 1
    with pytest.raises(RunError, match=r"prompt 2: its 4 tokens.*lower max_new_tokens to 4"):
        samples(bytes_with(seq_len=8), prompts=["abc", "abcd"], max_new_tokens=5)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"prompts": [[USER]]}, "prompt 1: a conversation needs a chat template"),
        ({"prompts": "a", "apply_chat_template": True}, "the tokenizer has no chat template"),
        ({"prompts": "a", "chat_template": "{{ raise_exception('no') }}"}, "prompt 1: .*refuses"),
        ({"prompts": "<|eos|>"}, "prompt 1: .*id 257, but the model's vocab_size is 257"),
    ],
)
def test_a_mistake_names_the_key(keys, said):
    with pytest.raises(RunError, match=rf"^validation\.samples: {said}"):
        samples(bytes_with(vocab_size=257), **keys)


def test_the_harness_is_not_imported_until_a_task_is_opened():
    code = "import sys, heldout.trainer.tasks.samples, heldout.trainer.tasks.opening;"
    code += "print({'lm_eval', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
