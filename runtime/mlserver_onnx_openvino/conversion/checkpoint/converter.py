"""The steps from a folder of safetensors to a folder with an ONNX graph."""

from pathlib import Path

from ...config.hub.folder import read_json
from ...core.errors import LoadError
from .decoder import write_decoder
from .errors import Unsupported
from .families import parse_config
from .layout import check_weights, converted_bytes, parameter_count
from .tensors import read_tensors


class CheckpointConverter:
    """Converts one checkpoint. The constructor reads only its `config.json`.

    Both that and `convert` may raise `Unsupported`. Any thread may read `done`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        values = read_json(folder / "config.json")
        if not isinstance(values, dict):
            raise LoadError(f"{folder / 'config.json'}: expected a JSON object")
        self._config = parse_config(values)
        self._values_read = 0
        self._values = parameter_count(self._config)

    @property
    def done(self) -> float:
        return min(self._values_read / self._values, 1)

    def converted_bytes(self, bits: int | None) -> int:
        return converted_bytes(self._config, bits)

    def convert(self, bits: int | None, output: Path) -> None:
        """Writes the graph and its weights. Without `bits`, those are in FP32."""
        tensors = read_tensors(self._folder, self._count)
        check_weights(self._config, tensors)
        self._values_read = 0
        try:
            write_decoder(self._config, tensors, bits, output)
        except ValueError as error:
            raise Unsupported(f"config.json does not fit together: {error}") from None

    def _count(self, values: int) -> None:
        self._values_read += values
