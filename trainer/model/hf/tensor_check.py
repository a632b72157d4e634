"""Checks a published tensor-parallel plan on the job's own ranks, before the model is built.

Many plans were written for inference. One that forgets a norm on split heads gives the right loss
and a wrong gradient, so the gradients of a miniature are compared, split and whole.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from ...errors import RunError
from ...parallel.mesh import Mesh
from ..interface import DeferredLogits
from .miniature import LARGE, as_arguments, sample_documents
from .model import TransformersModel
from .probe import briefly
from .tensor_plan import complete_styles, tensor_styles

_TOLERANCE = 1e-3  # of a gradient's largest value. A missing sum over the ranks loses half of it.


def check_tensor_plan(build: Callable[[], TransformersModel], mesh: Mesh) -> None:
    """Raises on every rank unless TP gives one process's gradients. `build` makes a miniature."""
    try:
        expected, actual = _gradients(build(), mesh, False), _gradients(build(), mesh, True)
        floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values())
        wrong = [
            name.removeprefix("lm.")
            for name, gradient in expected.items()
            if (actual[name] - gradient).abs().max() > _TOLERANCE * (gradient.abs().max() + floor)
        ]
        problem = wrong and f"changes the gradient of {wrong[-1]}"
    except Exception as error:  # a model's code may raise anything, alike on every rank
        problem = f"does not run ({briefly(error)})"
    with mesh.world.together():
        if problem:
            raise RunError(
                f"parallelism: tp {mesh.layout.tp} is not possible: the plan that this model "
                f"publishes (base_model_tp_plan) {problem}"
            )


def _gradients(model: TransformersModel, mesh: Mesh, split: bool) -> dict[str, Tensor]:
    device = mesh.device.location
    head = model.lm.get_output_embeddings()
    for name, parameter in head.named_parameters() if head else ():  # untied, as TP would leave it
        setattr(head, name, nn.Parameter(parameter.detach()))
    model.to(device)
    if split:
        parallelize_module(model, mesh.tensor_parallel, tensor_styles(model), src_data_rank=None)
        complete_styles(model)
    for parameter in model.parameters():  # experts are never split, and their gradients are large
        is_experts = parameter.ndim == 3 and parameter.numel() > LARGE
        parameter.requires_grad_(parameter.is_floating_point() and not is_experts)
    arguments = as_arguments([[document] for document in sample_documents(model.lm, (12, 12))])
    uploaded = {k: v if k == "host_offsets" else v.to(device) for k, v in arguments.items()}
    output = model(**uploaded)[0]
    output = output.hidden if isinstance(output, DeferredLogits) else output
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    (output * weights.to(device)).sum().backward()
    return {
        name: gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        for name, parameter in model.named_parameters()
        if (gradient := parameter.grad) is not None and gradient.numel()
    }
