"""Jinja's sandbox, with bounds on a rendering's work, so that a runaway template is an error."""

from collections.abc import Sized
from typing import Any, cast

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...reading.limits import MAX_RECORD_CHARACTERS

MAX_LOOP_STEPS = 10_000_000
_STEPS_FOR_A_PAIR = 10  # Published templates look through all the messages for each message.
_STEPS_FOR_A_MACRO = 20  # A call takes about as long as this many steps of a loop.
_MAX_NUMBER_BITS = 1 << 16


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters["spend_steps"] = _spend_steps
        self.steps_left = 0

    def bounded_template(self, source: str) -> jinja2.Template:
        """Compiles `source` such that each loop and macro spends steps when it begins."""
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _spending(cast(nodes.Expr, loop.iter), 1)
        for macro in list(tree.find_all(nodes.Macro)):
            macro.body.insert(0, nodes.ExprStmt(_spending(nodes.Const(None), _STEPS_FOR_A_MACRO)))
        tree.set_lineno(1).set_environment(self)
        return self.from_string(tree)

    def render(self, template: jinja2.Template, values: dict[str, Any]) -> str:
        self.steps_left = MAX_LOOP_STEPS + _STEPS_FOR_A_PAIR * len(values["messages"]) ** 2
        pieces, size = [], 0
        for piece in template.generate(values):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_RECORD_CHARACTERS:
                raise _too_long()
        return "".join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_NUMBER_BITS:
                raise SecurityError(f"it makes a number of over {_MAX_NUMBER_BITS:,} bits")
        for repeated, times in ((left, right), (right, left)):
            is_repetition = isinstance(repeated, Sized) and isinstance(times, int)
            if is_repetition and len(repeated) * times > MAX_RECORD_CHARACTERS:
                raise _too_long()
        return super().call_binop(context, operator, left, right)


def _spending(value: nodes.Expr, steps: int) -> nodes.Filter:
    return nodes.Filter(value, "spend_steps", [nodes.Const(steps)], [], None, None)


@jinja2.pass_context  # which keeps Jinja from running it once and for all, as it compiles
def _spend_steps(context: Context, items: Any, steps: int) -> Any:
    sandbox = context.environment
    assert isinstance(sandbox, BoundedSandbox)
    sandbox.steps_left -= steps + (len(items) if isinstance(items, Sized) else 0)
    if sandbox.steps_left < 0:
        raise SecurityError(f"its loops take over {MAX_LOOP_STEPS:,} steps")
    return items


def _too_long() -> SecurityError:
    return SecurityError(f"it writes over {MAX_RECORD_CHARACTERS:,} characters")
