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
from mlserver_onnx_openvino.generation.decoder import Prompt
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
_TEXT = " ".join(sentences(2000))
LONG_CONTEXT = 4000
SMALL = exports.SMOL
LARGE = SMALL.replace("135M", "1.7B")


class Files:
    def __init__(self, tools: Path, name: str, source: str) -> None:
        self._tools = tools
        self.name = name
        self._source = source
        self._folder = FOLDER / name
        self._folder.mkdir(parents=True, exist_ok=True)

    def ours(self, weights: str = "f32") -> Path:
        command = [Path(sys.executable).with_name("mlserver-onnx-openvino"), "pull"]
        if weights != "f32":
            command += ["--weights", weights]
        command += [self._source, "--output"]
        return exports.make_once(self._folder / f"ours-{weights}", command)

    def gguf(self, kind: str) -> Path:
        if kind == "F32":
            patterns = ["*.json", "model*.safetensors"]
            hub = snapshot_download(self._source, allow_patterns=patterns)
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

    def our_divergences(self, *weights: str) -> list[tuple[float, float]]:
        """Where llama-perplexity judges, and at the end of a long text."""
        tokenizer = Tokenizer.from_file(str(self.ours() / "tokenizer.json"))
        ids = tokenizer.encode(" ".join(sentences(2000))).ids[:LONG_CONTEXT]
        chunks = np.reshape(ids[: _CHUNK * _CHUNKS], (-1, 1, _CHUNK))

        def distributions(folder: Path) -> list[np.ndarray]:
            subject = find_model(folder)
            verified = asyncio.run(Verified.make(subject, subject.files, Overrides()))
            with contextlib.closing(verified), decoder_of(verified) as decoder:
                runs = [
                    decoder.extend(decoder.new_cache(0), chunk, _CHUNK // 2)
                    for chunk in chunks
                ]
                cache, _ = decoder.prefill(Prompt([], ids[:-_CHUNK]))
                ending = decoder.extend(cache, np.array([ids[-_CHUNK:]]), _CHUNK)
            return [log_softmax(np.concatenate(runs)[:, :-1]), log_softmax(ending)]

        def divergence(wanted: np.ndarray, actual: np.ndarray) -> float:
            return float((np.exp(wanted) * (wanted - actual)).sum(-1).mean())

        in_f32 = distributions(self.ours())
        return [
            tuple(map(divergence, in_f32, distributions(self.ours(each))))
            for each in weights
        ]


def _run(program: str, *arguments: object) -> str:
    command = [LLAMA / "build/bin" / program, *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
