"""An `Inference` on a recipe's model, some requests, and their answers from transformers alone."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

from heldout.trainer import Recipe
from heldout.trainer.engine.search import policy_of
from heldout.trainer.inference.inference import Inference
from heldout.trainer.inference.requests import Continuation, Prompt
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.setup.engines import fit_micro_batches, start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from heldout.trainer.setup.session import connect
from tests.runs import changed
from tests.trainer.model.folders import starting_from

SEQ_LEN = 48
STOP_IDS = tuple(range(0, 259, 9))  # enough of them that answers end at different times


def recipe_for(folder, model=None, **changes):
    values = starting_from(folder, model, data={"seq_len": SEQ_LEN})
    return changed(changed(values, validation={"eval_micro_batch_size": 2}), **changes)


@contextmanager
def opened(values, model=None, plan=None, interrupted=lambda: False):
    """Yields an `Inference` and its engine."""
    recipe = Recipe.model_validate(values)
    with ExitStack() as stack:
        world = connect(recipe, stack).world
        job = plan_job(recipe, world.size, UserParts(model, plan), training=False)
        _, backoff = fit_micro_batches(job, world, job.eval_plan, policy_of(recipe.training), None)
        engine = start_engine(job, Mesh(world, job.layout), model)
        yield Inference(engine, backoff, interrupted), engine


def ignore(done, total):
    pass


def decode(tokens):
    return "".join(f"<{token}>" for token in tokens)


def ask(values, continuations, prompts, model=None, plan=None):
    with opened(values, model, plan) as (inference, _):
        likelihoods = inference.likelihoods(continuations, ignore)
        return likelihoods, inference.generate(prompts, decode, ignore)


def ids(*parts):
    return np.concatenate(parts).astype(np.int32)


def some_prompts(count=9, **options):
    """Of many lengths. Some begin alike, and one fills `SEQ_LEN`."""
    rng = np.random.default_rng(0)
    shared = rng.integers(259, size=6)
    prompts = [Prompt(ids(rng.integers(259, size=SEQ_LEN - 4)), 4, **options)]
    for index in range(1, count):
        tokens = ids(shared[: 6 * (index % 2)], rng.integers(259, size=rng.integers(1, 9)))
        prompts.append(Prompt(tokens, int(rng.integers(1, 12)), STOP_IDS, seed=index, **options))
    return prompts


def some_continuations(reference, questions=5):
    """Choices of questions that share examples, and every awkward relation between two requests."""
    rng = np.random.default_rng(1)
    examples, requests = rng.integers(259, size=7), []
    for index in range(questions):
        context = ids(examples[: 7 * (index % 2)], rng.integers(259, size=rng.integers(1, 20)))
        requests += [Continuation(context, ids(rng.integers(259, size=n))) for n in (1, 1, 3, 6)]
    greedy = ids(generated(reference, Prompt(context, 3)))
    whole = ids(rng.integers(259, size=SEQ_LEN + 1))
    return [
        *requests,
        requests[2],
        Continuation(context, greedy),
        Continuation(context, ids(greedy[:2], [(greedy[2] + 1) % 259])),
        Continuation(context, greedy[:2]),  # its input is a prefix of another's
        Continuation(ids(context, greedy[:1]), greedy[1:]),  # the same input, with fewer targets
        Continuation(context, greedy[:0]),
        Continuation(whole[:1], whole[1:]),
        Continuation(whole[:1], ids([258])),
    ]


@torch.no_grad()
def generated(reference, prompt, **options):
    tokens = torch.tensor(prompt.tokens)[None].long()
    output = reference.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=prompt.max_new_tokens,
        eos_token_id=[*prompt.stop_ids, 10**6],  # an empty list would mean the model's own
        pad_token_id=0,
        do_sample=False,
        repetition_penalty=prompt.decoding.repetition_penalty,
        **options,
    )
    return output[0, tokens.shape[1] :].tolist()


@torch.no_grad()
def likelihood(reference, request):
    whole = torch.tensor(ids(request.context, request.tokens)).long()
    first = len(request.context)
    scores = reference(whole[None, :-1] if len(whole) > first else whole[None]).logits[0]
    scores, targets = scores[first - 1 : len(whole) - 1].double().log_softmax(-1), whole[first:]
    return scores.gather(1, targets[:, None]).sum().item(), scores.argmax(-1).equal(targets)


def assert_likelihoods(found, reference, continuations, tolerance=1e-4):
    values, greedy = zip(*(likelihood(reference, c) for c in continuations), strict=True)
    assert [entry.log_probability for entry in found] == pytest.approx(values, abs=tolerance)
    assert [entry.is_greedy for entry in found] == list(greedy)


def assert_answers(found, reference, continuations, prompts, **options):
    assert_likelihoods(found[0], reference, continuations)
    assert found[1] == [generated(reference, prompt, **options) for prompt in prompts]
