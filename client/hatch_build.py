"""Generates the package's gRPC code from ../proto when it is built."""

from importlib import metadata, resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class GenerateStubs(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protos = Path(self.root).parent / "proto"
        names = ["key", "job", "plan", "run", "coordinator"]
        includes = [f"-I{protos}", f"-I{resources.files('grpc_tools') / '_proto'}"]
        for outputs, files in ((["python", "pyi"], names), (["grpc_python"], ["coordinator"])):
            flags = [f"--{output}_out={self.root}" for output in outputs]
            if protoc.main(["protoc", *includes, *flags, *(f"muond/v1/{f}.proto" for f in files)]):
                raise RuntimeError(f"protoc could not compile {protos}")


class PinRuntimes(MetadataHookInterface):
    """Generated code refuses a runtime older than its generator."""

    def update(self, project: dict[str, Any]) -> None:
        generator = metadata.requires("grpcio-tools") or []
        project["dependencies"] = [r for r in generator if r.startswith(("grpcio", "protobuf"))]
