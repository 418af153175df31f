"""In a child process: Optimum's export, with a check of each checkpoint that it loads.

transformers fills a weight that the checkpoint lacks with random numbers, and drops
one that its class lacks. It only warns of both.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import LoadError
from ...core.processes import become_child
from ...core.tensors import listed

# The process has refused the model, and the last line of its errors says why.
REFUSED = 3
# Older checkpoints hold these buffers, and a pooler that their head does not read.
_UNUSED = re.compile(
    r"(.*\.)?(pooler\..*|position_ids|num_batches_tracked|inv_freq|masked_bias|version)"
)
# The heads that embedders were first trained with.
_PRETRAINING_HEAD = re.compile(
    r"(cls|lm_head|predictions|sop_classifier|vocab_(transform|layer_norm|projector))\."
    r"|(head|decoder)\.(dense|norm|weight|bias)"
)


def check_weights(model: Any, loading: Mapping[str, Sequence[Any]]) -> None:
    """`loading` is the report of `from_pretrained`."""
    missing = list(loading["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        # A checkpoint with another head has none, and the tokens' vectors need none.
        model.pooler = None
        missing = []
    kind = type(model).__name__
    if missing:
        raise LoadError(
            f"its checkpoint lacks {len(missing)} weights of {kind}, which would be "
            f"random: {listed(sorted(missing)[:3])}"
        )
    left_out = [key for key in loading["unexpected_keys"] if not _UNUSED.fullmatch(key)]
    if model.base_model is model:
        left_out = [key for key in left_out if not _PRETRAINING_HEAD.match(key)]
    if left_out:
        raise LoadError(
            f"its checkpoint has {len(left_out)} weights that {kind} would leave out: "
            f"{listed(sorted(left_out)[:3])}"
        )


def export(source: str, task: str, library: str, output: str) -> None:
    import transformers
    from optimum.exporters.onnx import main_export

    load = transformers.PreTrainedModel.from_pretrained.__func__

    def load_checked(kind: type, *arguments: Any, **options: Any) -> Any:
        model, loading = load(kind, *arguments, **options, output_loading_info=True)
        check_weights(model, loading)
        return model

    transformers.PreTrainedModel.from_pretrained = classmethod(load_checked)
    main_export(source, output, task=task, library_name=library)


if __name__ == "__main__":
    become_child()
    try:
        export(*sys.argv[1:])
    except LoadError as error:
        print(f"\n{error}", file=sys.stderr)
        sys.exit(REFUSED)
