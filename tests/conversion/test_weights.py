import numpy as np
import onnx
import pytest

from mlserver_onnx_openvino.conversion.weights import quantise_weights
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.core.messages import CPU
from tests.support import generators, graphs, llamas
from tests.support.graphs import node, tensor


@pytest.mark.parametrize(
    ("bits", "for_openvino", "most"),
    [(8, False, 0.04), (8, True, 0.04), (4, False, 0.4)],
)
async def test_a_quantised_decoder_is_close_fused_and_batched(
    load_here, tmp_path, bits, for_openvino, most
):
    graph = quantise_weights(
        llamas.decoder(llamas.FAMILIES["qwen2"]), bits, for_openvino
    )
    original = llamas.decoder(llamas.FAMILIES["qwen2"])
    wanted, got = (
        llamas.logits(g, b"hello world")[:, 97:123] for g in (original, graph)
    )
    assert 0 < (wanted - got).std() / wanted.std() < most
    model = await load_here(None, llamas.save(tmp_path / "m", graph), providers=[CPU])
    layout = model.backend._runner.plan.layout  # noqa: SLF001
    assert layout.is_paged or layout.is_in_place
    assert layout.takes_mixed_batches and layout.takes_chunks
    assert llamas.is_greedy(graph, "hello", await model.generate("hello", max_tokens=5))
    if for_openvino:
        model = await load_here(None, tmp_path / "m", fallback=False)
        assert await model.generate("hello", max_tokens=1)


async def test_the_branches_of_a_merged_decoder_are_quantised(load_here, tmp_path):
    folder = generators.save_encoder_decoder(tmp_path / "m", is_merged=True)
    path = folder / "decoder_model_merged.onnx"
    onnx.save(graph := quantise_weights(onnx.load(path), 8), path)
    for branch in graph.graph.node[0].attribute:
        assert "MatMulIntegerToFloat" in {each.op_type for each in branch.g.node}
    model = await load_here(None, folder, providers=[CPU])
    assert await model.generate("a", max_tokens=3) == generators.expected("a", 3, True)


@pytest.mark.parametrize("is_turned", [0, 1])
def test_a_gemm_keeps_its_bias_and_any_width(is_turned):
    w, b, x = (generators.weights("w", *shape) for shape in ([40, 7], [7], [3, 40]))
    x[0] = 0
    gemm = node("Gemm", "x w b", "y", transB=is_turned)
    ends = [tensor("x", shape=[3, 40])], [tensor("y", shape=None)]
    graph = graphs.model([gemm], *ends, w=w.T if is_turned else w, b=b)
    (y,) = generators.session(quantise_weights(graph, 8)).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ w + b, atol=0.2)


def test_a_graph_without_matrices_is_refused():
    with pytest.raises(LoadError, match="no matrices in FP32"):
        quantise_weights(graphs.adder(1), 8)
