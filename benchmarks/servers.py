"""Starting the three servers, each with one model."""

import json
import shutil
import subprocess
from pathlib import Path

import onnx

from tests.support import graphs, v2
from tests.support.server import Server, free_ports

from .workloads import workload

PEERS = Path(__file__).with_name("peers")
# What a peer cannot take.
LACKS = {"ours": (), "before": (), "stock": ("binary",), "Triton": ("np_gzip",)}


def start_ours(
    root: Path, model: str, checkout: Path | None = None, **extra: object
) -> Server:
    """With a `checkout`, its source serves in place of the installed one."""
    graphs.save_settings(
        root / model, extra, max_batch_size=workload(model).max_batch_size
    )
    (root / model / "model.onnx").write_bytes(workload(model).onnx)
    return with_defaults(root, checkout)


def with_defaults(root: Path, checkout: Path | None = None) -> Server:
    source = checkout and {"PYTHONPATH": f"{checkout}/runtime:{checkout}/codecs"}
    defaults = ["openvino_poll_seconds", "openvino_frontends", "openvino_cache_dir"]
    return Server(root, env=source, **dict.fromkeys(defaults))


def start_stock(root: Path, model: str) -> Server:
    graphs.save_settings(root / model, implementation="stock_runtime.Stock")
    (root / model / "model.onnx").write_bytes(workload(model).onnx)
    shutil.copy(PEERS / "stock_runtime.py", root / model)
    return Server(root, model_repository_implementation=None)


def start_triton(root: Path, model: str, environment: Path) -> Server:
    folder = root / "models" / model
    (folder / "1").mkdir(parents=True)
    (folder / "1/graph.bin").write_bytes(workload(model).onnx)
    shutil.copy(PEERS / "triton_model.py", folder / "1/model.py")
    (folder / "config.pbtxt").write_text(_triton_config(model))
    return launch_triton(root, environment)


def launch_triton(root: Path, environment: Path) -> Server:
    """It serves `root`/models. The venv has `nvidia-pytriton`, with the real server."""
    environment = environment.absolute()
    facts = (
        "import json, sys, sysconfig as s; print(json.dumps([s.get_path('purelib'), "
        "sys.base_prefix, s.get_config_var('LIBDIR'), s.get_python_version()]))"
    )
    output = subprocess.check_output([environment / "bin/python", "-c", facts])
    packages, home, libraries, version = json.loads(output)
    triton = Path(packages, "pytriton/tritonserver")
    backend = root / "backends/python"
    shutil.copytree(triton / "backends/python", backend)
    shutil.copytree(
        triton / "python_backend_stubs" / version, backend, dirs_exist_ok=True
    )
    ports = free_ports(3)
    command = [
        triton / "bin/tritonserver",
        f"--model-repository={root / 'models'}",
        f"--backend-directory={backend.parent}",
    ]
    for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
        command += [f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]
    variables = {
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{libraries}",
        "PYTHONHOME": home,
        "PYTHONPATH": packages,
        # Its Python takes its packages from the first `python3` on the path.
        "PATH": f"{environment}/bin:/usr/bin:/bin",
    }
    return Server(root, command=command, env=variables, ports=ports)


def _triton_config(model: str) -> str:
    load = workload(model)
    skipped = 1 if load.max_batch_size else 0
    lines = ['backend: "python"', "instance_group [{count: 2, kind: KIND_CPU}]"]
    if load.max_batch_size:
        lines += [f"max_batch_size: {load.max_batch_size}", "dynamic_batching {}"]
    for name, array in load.inputs.items():
        kind = v2.datatype_of(array)
        sizes = list(array.shape[skipped:])
        lines.append(f'input {{name: "{name}", data_type: TYPE_{kind}, dims: {sizes}}}')
    output = onnx.load_from_string(load.onnx).graph.output[0]
    sizes = [-1] * (len(output.type.tensor_type.shape.dim) - skipped)
    lines.append(
        f'output {{name: "{output.name}", data_type: TYPE_FP32, dims: {sizes}}}'
    )
    return "\n".join(lines)
