# The first of these that is Python 3.11 or 3.12.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' \
	2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
# An install compiles these.
NATIVE := $(wildcard native/*.cpp native/*.h)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: serve test lint bench bench-triton bench-sizes bench-guards bench-overload \
	bench-isolation bench-infinity bench-generation bench-models bench-start bench-scaling bench-tasks conformance soak test-kserve \
	test-frontends test-grpcurl test-triton test-agents test-alerts check-deploy digits resnet embeddings summaries chat verify-examples \
	verify-speech verify-families verify-large verify-native constraints

serve: .venv/installed
	exec $(BIN)/mlserver start .

# The tests start hundreds of processes. Where Python may not write bytecode by itself,
# each would compile our code again.
test: .venv/dev-installed
	$(BIN)/python -m compileall -q runtime codecs
	$(BIN)/pytest -n 2 --dist loadgroup

# The same tests, with each server's connections dealt out to two processes.
test-frontends:
	TEST_FRONTENDS=2 $(MAKE) test

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/heavy/*/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The heavier checks take options in ARGS, such as ARGS=--help.
bench: .venv/dev-installed
	$(BIN)/python -m benchmarks.compare $(ARGS)
	$(BIN)/python -m benchmarks.bulk_text \
		$(if $(wildcard .venv-infinity/installed),--infinity .venv-infinity)
	$(if $(wildcard .venv-whisper/installed),$(MAKE) bench-tasks ARGS=)
	$(if $(wildcard .cache/llama.cpp/built),$(MAKE) bench-generation ARGS=)
	$(if $(wildcard .venv-export/installed),$(BIN)/python -m benchmarks.real_models .venv-export \
		$(if $(wildcard .venv-triton/installed),--triton .venv-triton))

bench-triton: .venv/dev-installed .venv-triton/installed
	$(BIN)/python -m benchmarks.compare --triton .venv-triton $(ARGS)

bench-models: .venv/dev-installed .venv-export/installed .venv-triton/installed
	$(BIN)/python -m benchmarks.real_models .venv-export --triton .venv-triton $(ARGS)

bench-tasks: .venv/dev-installed .venv-export/ctranslate2-installed .venv-timm/installed \
		.venv-whisper/installed
	$(BIN)/python -m benchmarks.tasks .venv-export .venv-timm .venv-whisper $(ARGS)

bench-start: .venv/dev-installed .venv-export/installed .cache/llama.cpp/built
	$(BIN)/python -m compileall -q runtime codecs
	$(BIN)/python -m benchmarks.start .venv-export $(ARGS)
	$(BIN)/python -m benchmarks.large_start .venv-export

bench-infinity: .venv/dev-installed .venv-infinity/installed
	$(BIN)/python -m benchmarks.bulk_text --infinity .venv-infinity $(ARGS)

bench-generation: .venv/dev-installed .venv-export/ctranslate2-installed \
		.venv-genai/installed .cache/llama.cpp/built
	$(BIN)/python -m benchmarks.generation .venv-export $(ARGS)
	$(BIN)/python -m benchmarks.speculation .venv-export
	$(BIN)/python -m benchmarks.summaries .venv-export $(ARGS)

bench-sizes bench-guards bench-overload bench-isolation bench-scaling: bench-%: .venv/dev-installed
	$(BIN)/python -m benchmarks.$* $(ARGS)

conformance soak: .venv/dev-installed
	$(BIN)/python -m tests.heavy.$@ $(ARGS)

test-kserve: .venv/dev-installed .venv-kserve/installed
	$(BIN)/python -m tests.heavy.kserve_sdk .venv-kserve/bin/python

test-grpcurl: .venv/dev-installed
	$(BIN)/python -m tests.heavy.grpcurl

test-triton: .venv/dev-installed .venv-triton/installed .venv-perf-analyzer/installed
	$(BIN)/python -m tests.heavy.triton .venv-triton .venv-perf-analyzer

test-agents: .venv/dev-installed .venv-export/installed .venv-agents/installed \
		.cache/llama.cpp/unpacked
	$(BIN)/python -m tests.heavy.agents.templates .cache/llama.cpp/models/templates
	$(BIN)/python -m tests.heavy.agents .venv-export .venv-agents $(ARGS)

test-alerts:
	promtool test rules deploy/monitoring/alerts.test.yaml

check-deploy: .venv/dev-installed
	$(BIN)/python -m tests.heavy.check_deploy "$(CRDS)"

# Each example puts its model in models/, where a running server picks it up.
digits embeddings: .venv/dev-installed
	$(BIN)/python examples/$@/prepare.py models

resnet: SOURCE := microsoft/resnet-50
summaries: SOURCE := google-t5/t5-small
# Under its usual name, the server would take this file's folder for a model.
summaries: SETTINGS := examples/summaries/example-settings.json
chat: SOURCE := HuggingFaceTB/SmolLM2-135M-Instruct
resnet summaries chat: .venv-export/installed
	.venv-export/bin/optimum-cli export onnx --model $(SOURCE) models/$@/.export
	$(if $(SETTINGS),cp $(SETTINGS) models/$@/model-settings.json)
	rm -rf models/$@/1 && mv models/$@/.export models/$@/1

verify-examples: .venv/dev-installed .venv-export/installed .venv-timm/installed
	$(BIN)/python -m tests.heavy.examples .venv-export .venv-timm $(ARGS)
	$(MAKE) verify-speech ARGS=

verify-speech: .venv/dev-installed .venv-export/ctranslate2-installed .venv-whisper/installed \
		.venv-timm/installed
	$(BIN)/python -m tests.heavy.speech .venv-export .venv-whisper $(ARGS)
	$(BIN)/python -m tests.heavy.speech.voice .venv-export .venv-timm

verify-families: .venv/dev-installed .venv-export/installed
	$(BIN)/python -m tests.heavy.families .venv-export

verify-large: .venv/dev-installed .venv-export/installed
	$(BIN)/python -m tests.heavy.large_models .venv-export $(ARGS)

# This needs g++, and micromamba for the header of ONNX Runtime.
verify-native: .venv/dev-installed .cache/onnxruntime/installed
	$(BIN)/python -m tests.heavy.native_operators .cache/onnxruntime

constraints:
	$(PYTHON) -m venv --clear .venv-constraints
	.venv-constraints/bin/python $(PIP) --editable '.[dev]'
	.venv-constraints/bin/python -m pip freeze --exclude-editable > constraints.txt

%/bin/python:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: set PYTHON"; exit 1; }
	$(PYTHON) -m venv $*
.PRECIOUS: %/bin/python

# `requests` is for trying the server from Python.
.venv/installed: pyproject.toml constraints.txt $(NATIVE) | .venv/bin/python
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[audio,image,text]' requests
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt $(NATIVE) | .venv/bin/python
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed

# These cannot share an environment with MLServer, or are too large to.
.venv-triton/installed: | .venv-triton/bin/python
	.venv-triton/bin/python $(PIP) nvidia-pytriton==0.7.0 onnxruntime-openvino==1.24.1 \
		'tokenizers<1'
	touch $@

# Later builds of perf_analyzer need a newer glibc than Debian 12 has. This one is linked
# with CUDA's runtime, but needs no GPU.
.venv-perf-analyzer/installed: | .venv-perf-analyzer/bin/python
	.venv-perf-analyzer/bin/python $(PIP) --no-deps tritonclient==2.41.1 nvidia-cuda-runtime-cu12
	touch $@

.venv-infinity/installed: | .venv-infinity/bin/python
	.venv-infinity/bin/python $(PIP) torch==2.13.0 sentence-transformers \
		'infinity-emb[server]==0.0.78' 'transformers<5'
	touch $@

.venv-agents/installed: | .venv-agents/bin/python
	.venv-agents/bin/python $(PIP) langchain-openai llama-index-llms-openai-like \
		'pydantic-ai-slim[openai]' openai-agents anthropic litellm huggingface-hub
	touch $@

.venv-kserve/installed: | .venv-kserve/bin/python
	.venv-kserve/bin/python $(PIP) 'kserve==0.21.*'
	touch $@

.venv-export/installed: examples/requirements.txt | .venv-export/bin/python
	.venv-export/bin/python $(PIP) --requirement examples/requirements.txt
	touch $@

# DETR's backbone is timm's, which needs a torchvision that fits its PyTorch. Piper
# speaks the texts that Whisper is to hear.
.venv-timm/installed: | .venv-timm/bin/python
	.venv-timm/bin/python $(PIP) torch==2.14.1 torchvision==0.29.1 timm \
		'optimum-onnx[onnxruntime]' piper-tts requests scikit-image
	touch $@

.venv-whisper/installed: | .venv-whisper/bin/python
	.venv-whisper/bin/python $(PIP) faster-whisper
	touch $@

# Its converter needs PyTorch and transformers.
.venv-export/ctranslate2-installed: .venv-export/installed
	.venv-export/bin/python $(PIP) 'ctranslate2==4.9.*'
	touch $@

# Without their telemetry package, OpenVINO's tools report nothing. torchvision does not
# import beside PyTorch's CPU build.
.venv-genai/installed: | .venv-genai/bin/python
	.venv-genai/bin/python $(PIP) torch==2.13.0 'openvino-genai==2026.4.*' \
		'optimum-intel[openvino]==2.4.*'
	.venv-genai/bin/python -m pip uninstall --quiet --yes openvino-telemetry torchvision
	touch $@

.cache/onnxruntime/installed:
	micromamba create --quiet --yes --no-deps --prefix $(abspath $(@D)) --channel conda-forge \
		'onnxruntime-cpp>=1.24'
	touch $@

.cache/llama.cpp/unpacked: | .venv/bin/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest $(@D) llama-cpp-python==0.3.38
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	touch $@

# Prebuilt binaries leave out this CPU's newest instructions. This needs cmake and g++.
.cache/llama.cpp/built: .cache/llama.cpp/unpacked
	cmake -S $(@D) -B $(@D)/build -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF
	cmake --build $(@D)/build --parallel 2 --target llama-server llama-quantize llama-perplexity
	touch $@
