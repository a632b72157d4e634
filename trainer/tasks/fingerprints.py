"""Digests of requests and grading rules, which are equal in any process and on any machine."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial

from ..inference.requests import Continuation, Prompt


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_plain).encode()).hexdigest()


def digest_requests(requests: Iterable[Continuation | Prompt]) -> str:
    total = hashlib.sha256()
    for request in requests:
        if isinstance(request, Continuation):
            tokens, rest = [request.context, request.tokens], ""
        else:
            stops = sorted(request.stop_ids), request.stop_texts
            tokens = [request.tokens]
            rest = digest(request.max_new_tokens, stops, asdict(request.decoding), request.seed)
        total.update(f"{[len(part) for part in tokens]}{rest}".encode())
        for part in tokens:
            total.update(part.astype("<i4").tobytes())
    return total.hexdigest()


def _plain(value: object) -> object:
    """Describes what JSON cannot hold, without any path or address."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if inspect.isfunction(value) or inspect.isclass(value):
        return [value.__qualname__, _source_of(value)]
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text


def _source_of(code: object) -> str | None:
    """Returns the whole file of a user's function, as the functions that it calls grade too."""
    if getattr(code, "__module__", "").startswith("lm_eval."):
        return None  # A new release of the harness should not part a run from its baseline.
    try:
        return "".join(inspect.findsource(code)[0])  # type: ignore[arg-type]
    except (OSError, TypeError):
        return None
