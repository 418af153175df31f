import pytest

from mlserver_onnx_openvino.cli.measure.timing import needs_another_round

STEADY, NOISY = [1.5, 1.52, 1.49, 1.5, 1.51], [1.2, 1.8, 1.5, 1.3, 1.7]


@pytest.mark.parametrize(
    ("gains", "to_beat", "has_time", "expected"),
    [
        (STEADY[:4], 1, False, True),
        (STEADY, 1, True, False),
        (NOISY, 1, True, True),
        (NOISY, 1, False, False),
        (NOISY[:1], 3, True, True),
        (NOISY[:2], 3, True, False),
    ],
)
def test_noise_adds_rounds_and_a_hopeless_model_gets_few(
    gains, to_beat, has_time, expected
):
    assert needs_another_round(gains, to_beat, has_time) is expected
