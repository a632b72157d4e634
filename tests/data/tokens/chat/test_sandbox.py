import pytest

from heldout.data.errors import DataError
from heldout.data.tokens.chat import sandbox
from heldout.data.tokens.chat.template import ChatTemplate
from tests.data.helpers import BYTES, chat, corpus_of, say

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
CONSTANT_LOOPS = "{% for a in '0123456789' %}" * 12 + "{% endfor %}" * 12
MACRO = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOPS, "its loops take over 1,000 steps"),
        (CONSTANT_LOOPS, "its loops take over 1,000 steps"),
        (MACRO, "its loops take over 1,000 steps"),
        ("{{ 'x' * 10**12 }}", "it writes over 5,000 characters"),
        ("{% for a in range(9) %}{{ 'x' * 1000 }}{% endfor %}", "it writes over 5,000 characters"),
        ("{{ 9 ** (9 ** 9) }}", "it makes a number of over 65,536 bits"),
        ("{{ " + "(" * 5000, "cannot be compiled"),
    ],
    ids=range(7),
)
def test_a_runaway_template_is_refused(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "MAX_LOOP_STEPS", 1000)
    monkeypatch.setattr(sandbox, "MAX_RECORD_CHARACTERS", 5000)
    with pytest.raises(DataError, match=message):
        corpus_of(tmp_path, [chat("a", "b")], chat_template=template)


def test_a_template_may_compare_every_pair_of_messages_at_each_rendering(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LOOP_STEPS", 10)
    source = "{% for a in messages %}{% for b in messages %}.{% endfor %}{% endfor %}{{ 2**3 * 2 }}"
    template = ChatTemplate(source, BYTES)
    for _ in range(20):
        assert template.render([say("user", "a")] * 30, {}) == "." * 900 + "16"
