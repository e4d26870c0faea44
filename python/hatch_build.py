"""Hatchling's hooks for the package.

It generates the gRPC code from proto/. With $MUOND_PROGRAMS, the folder that `./dev wheel` lays
out, the wheel gets the programs too; with $MUOND_TORCH_CORE, which build_backend.py sets, only
muond.torch's libraries. It needs no compiler and no PyTorch itself.
"""

import os
import platform
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

SOURCE = Path(__file__).parent
PROGRAMS = os.environ.get("MUOND_PROGRAMS")


class AddFiles(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protos = SOURCE.parent / "proto"
        names = [path.stem for path in sorted(protos.glob("muond/v1/*.proto"))]
        includes = [f"-I{protos}", f"-I{resources.files('grpc_tools') / '_proto'}"]
        for outputs, files in ((["python", "pyi"], names), (["grpc_python"], ["coordinator"])):
            flags = [f"--{output}_out={SOURCE}" for output in outputs]
            if protoc.main(["protoc", *includes, *flags, *(f"muond/v1/{f}.proto" for f in files)]):
                raise RuntimeError(f"protoc could not compile {protos}")
        if compiled := PROGRAMS or os.environ.get("MUOND_TORCH_CORE"):
            # No part of it links Python, so one wheel serves every version.
            build_data |= {"pure_python": False, "tag": f"py3-none-linux_{platform.machine()}"}
            build_data["force_include"][compiled] = "muond"


class AddMetadata(MetadataHookInterface):
    def update(self, project: dict[str, Any]) -> None:
        # Generated code refuses a runtime older than its generator.
        generator = metadata.requires("grpcio-tools") or []
        project["dependencies"] = [r for r in generator if r.startswith(("grpcio", "protobuf"))]
        # torch.distributed cannot send an object without NumPy, and PyTorch does not bring it.
        project["dependencies"].append("numpy")
        torch = "torch"
        project["scripts"] = {}
        if PROGRAMS:
            torch += "==" + Path(PROGRAMS, "bin/torch-version").read_text().strip()
            project["scripts"] = {name: f"muond._programs:{name}" for name in ("muond", "muonctl")}
        project["optional-dependencies"] = {
            "optax": ["optax>=0.2.9", "jax>=0.10"],
            "keras": ["keras>=3.16,<4"],
            "tokenize": [
                "transformers>=5",
                *("ijson", "jinja2", "pyarrow", "tqdm", "xopen[zstd]>=2"),
            ],
            "export": [torch, "safetensors"],
            "torch": [torch],
            "transformers": [torch, "peft", "transformers>=5"],
        }
