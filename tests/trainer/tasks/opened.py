"""Opens tasks with the byte tokenizer, whose requests can be read back as text."""

from dataclasses import replace

import pytest

from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer.errors import RunError
from heldout.trainer.inference.requests import Likelihood
from heldout.trainer.tasks.config import TaskSource
from heldout.trainer.tasks.opening import open_task
from heldout.trainer.tasks.task import Prompting

LABEL = "validation.tasks.quiz"
BOS, EOS = 256, 257
BYTES = Prompting(load_tokenizer("bytes"), 512, 258, False, (EOS,), 0)
QUIZ = {
    "doc_to_text": "Q: {{q}}\nA:",
    "doc_to_choice": "{{options}}",
    "doc_to_target": "{{label}}",
}
SUMS = {
    "doc_to_text": "{{q}} =",
    "doc_to_target": "{{a}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16},
}


def bytes_with(**changes):
    return replace(BYTES, **changes)


def opened(prompting=BYTES, *, trusted=False, revisions=None, **keys):
    source = TaskSource.model_validate(keys)
    return open_task(source, prompting, label=LABEL, trust_remote_code=trusted, revisions=revisions)


def refusal(prompting=BYTES, **keys):
    with pytest.raises(RunError) as caught:
        opened(prompting, **keys)
    assert str(caught.value).startswith(LABEL)
    return str(caught.value)


def pairs(task):
    return [(BYTES.decode(r.context), BYTES.decode(r.tokens)) for r in task.continuations]


def expected(task):
    return [question.expected for question in task.metrics[0].questions]


def graded(task, log_probabilities=(), texts=()):
    likelihoods = [Likelihood(value, False) for value in log_probabilities]
    return task.grade(likelihoods, [[*text.encode(), EOS] for text in texts])
