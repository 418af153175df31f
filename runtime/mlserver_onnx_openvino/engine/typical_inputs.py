"""Makes inputs of a realistic size from a plan's samples, to time a model with."""

import numpy as np

from ..core.tensors import Array, Tensors, TensorSpec
from .plan import ExecutionPlan

IMAGE_SIDE = 224
TOKENS = 128


def enlarged(probe: Tensors, plan: ExecutionPlan) -> Tensors:
    """Enlarges a probe, which is as small as the graph allows, to a realistic size."""
    has_tokens = "input_ids" in probe
    limits = [limit.longest for limit in plan.guards.length_limits]

    def enlarge(spec: TensorSpec) -> Array:
        array = probe[spec.name]
        if spec.shape is None or not array.size or (array.ndim != 4 and not has_tokens):
            return array
        typical = min([TOKENS, *limits]) if has_tokens else IMAGE_SIDE
        shape = list(array.shape)
        for axis in range(1, array.ndim):
            # An axis of size 3 holds the colours. The sides of a probe are longer.
            if spec.shape[axis] == -1 and (has_tokens or shape[axis] != 3):
                shape[axis] = max(shape[axis], typical)
        return np.resize(array, shape)

    return {spec.name: enlarge(spec) for spec in plan.signature.inputs}
