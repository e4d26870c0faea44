"""write_messages.py FOLDER: writes the modules of FOLDER/muond/v1 from proto/, with their stubs.

protoc's own modules refuse a protobuf older than protoc, so pip would upgrade the user's. These
make only the calls that protobuf has kept since 3.20.
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc

PROTOS = Path(__file__).resolve().parents[2] / "proto"
MODULE = """\
from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

{imports}
DESCRIPTOR = descriptor_pool.Default().AddSerializedFile({serialized!r})
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""


def module_of(proto: str) -> str:
    return proto.removesuffix(".proto") + "_pb2"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names = [str(path.relative_to(PROTOS)) for path in sorted(PROTOS.glob("muond/v1/*.proto"))]
    includes = [f"-I{PROTOS}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        outputs = [f"--pyi_out={folder}", f"--descriptor_set_out={descriptors}"]
        if protoc.main(["protoc", *includes, *outputs, *names]):
            sys.exit(f"protoc could not compile {PROTOS}")
        files = FileDescriptorSet.FromString(descriptors.read_bytes()).file
    for file in files:
        imports = (f"import {module_of(name).replace('/', '.')}\n" for name in file.dependency)
        text = MODULE.format(imports="".join(imports), serialized=file.SerializeToString())
        (folder / f"{module_of(file.name)}.py").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
