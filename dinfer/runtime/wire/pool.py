"""dinfer's own descriptor pool.

tritonclient defines `package inference` too, and two definitions in protobuf's default pool refuse to
load together. Building the classes from descriptors also ties them to no version of protobuf.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

POOL = descriptor_pool.DescriptorPool()

_descriptors = (resources.files("dinfer.runtime.wire.generated") / "descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_descriptors).file:
    POOL.AddSerializedFile(_file.SerializeToString())


def _class_of(kind: Any) -> Any:
    """Protobuf's Python implementation, which some packages switch on, does not attach nested classes."""
    made = message_factory.GetMessageClass(kind)
    for name, nested in kind.nested_types_by_name.items():
        setattr(made, name, _class_of(nested))
    return made


def definitions(file_name: str) -> dict[str, Any]:
    """What protoc's own module for this file would hold."""
    file = POOL.FindFileByName(file_name)
    return {
        "DESCRIPTOR": file,
        **{name: _class_of(kind) for name, kind in file.message_types_by_name.items()},
        **{name: EnumTypeWrapper(enum) for name, enum in file.enum_types_by_name.items()},
    }
