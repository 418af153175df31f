"""Makes each engine's files of a language model, and measures their KL divergence."""

import asyncio
import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from mlserver_onnx_openvino.cli.measure.serving import Overrides, Verified
from mlserver_onnx_openvino.cli.measure.target import find_model
from mlserver_onnx_openvino.cli.optimize.next_tokens import decoder_of
from mlserver_onnx_openvino.core.messages import CPU
from mlserver_onnx_openvino.generation.sampler import log_softmax
from tests.support import exports
from tests.support.server import PROJECT

from .bulk_text import sentences
from .generators import LLAMA

FOLDER = exports.FOLDER.with_name("language-models")
GENAI = PROJECT / ".venv-genai"
# llama-perplexity cuts a text into chunks, and judges the second half of each.
_CHUNK = 256
_CHUNKS = 4
_TEXT = " ".join(sentences(200))


class Files:
    def __init__(self, tools: Path, name: str, source: str) -> None:
        self._tools = tools
        self._source = source
        self._folder = FOLDER / name
        self._folder.mkdir(parents=True, exist_ok=True)
        self.export = exports.export(tools, source, exports.FOLDER / name)

    def optimized(self, weights: str) -> Path:
        command = [Path(sys.executable).with_name("mlserver-onnx-openvino"), "optimize"]
        command += [self.export, "--concurrency", "1", "--weights", weights, "--output"]
        return exports.make_once(self._folder / weights, command)

    def gguf(self, kind: str) -> Path:
        if kind == "F32":
            hub = snapshot_download(self._source, allow_patterns=["*.json", "*.safet*"])
            script = [self._tools / "bin/python", LLAMA / "convert_hf_to_gguf.py"]
            command = [*script, hub, "--outtype", "f32", "--outfile"]
            return exports.make_once(self._folder / kind, command)
        if not (path := self._folder / kind).exists():
            _run("llama-quantize", self.gguf("F32"), path, kind)
        return path

    def genai(self) -> Path:
        command = [GENAI / "bin/optimum-cli", "export", "openvino", "--weight-format"]
        command += ["int8", "--model", self._source]
        return exports.make_once(self._folder / "genai", command)

    def their_divergences(self, *kinds: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text").write_text(_TEXT)
            options = f"-c {_CHUNK} --chunks {_CHUNKS} -f {folder}/text".split()
            options += ["--kl-divergence-base", f"{folder}/base", "-m"]
            _run("llama-perplexity", *options, self.gguf("F32"))
            logs = (
                _run("llama-perplexity", *options, self.gguf(kind), "--kl-divergence")
                for kind in kinds
            )
            return [float(re.search(r"Mean +KLD: +(\S+)", log)[1]) for log in logs]

    def our_divergences(self, *weights: str) -> list[float]:
        """At the positions that llama-perplexity judges."""
        tokenizer = Tokenizer.from_file(str(self.export / "tokenizer.json"))
        ids = np.reshape(
            tokenizer.encode(_TEXT).ids[: _CHUNK * _CHUNKS], (-1, 1, _CHUNK)
        )

        def distributions(folder: Path) -> np.ndarray:
            subject = find_model(folder)
            on_cpu = Overrides({"providers": [CPU]})
            verified = asyncio.run(Verified.make(subject, subject.files, on_cpu))
            with contextlib.closing(verified), decoder_of(verified) as decoder:
                runs = [
                    decoder.extend(decoder.new_cache(0), c, _CHUNK // 2) for c in ids
                ]
            return log_softmax(np.concatenate(runs)[:, :-1])

        wanted = distributions(self.export)
        gaps = (wanted - distributions(self.optimized(each)) for each in weights)
        return [float((np.exp(wanted) * gap).sum(-1).mean()) for gap in gaps]


def _run(program: str, *arguments: object) -> str:
    command = [LLAMA / "build/bin" / program, *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
