"""A worker's side of fault injection: it takes rules as gRPC messages."""

from dinfer.runtime.faults.rules import Faults
from dinfer.runtime.wire.generated import faults_pb2 as pb
from dinfer.runtime.wire.version import PROTOCOL_VERSION

PLAIN_FIELDS = ("stage", "model", "nth", "seed", "hang", "crash", "error", "message", "corrupt")
OPTIONAL_FIELDS = ("rate", "input_holds")


class FaultsEndpoint:
    def __init__(self) -> None:
        self.faults = Faults()
        self.protocol_version = PROTOCOL_VERSION

    def handle(self, request: pb.FaultsRequest) -> pb.FaultsReply:
        match request.WhichOneof("change"):
            case "add":
                fields = {name: getattr(request.add, name) for name in PLAIN_FIELDS}
                fields |= {
                    field.name: v for field, v in request.add.ListFields() if field.name in OPTIONAL_FIELDS
                }
                self.faults.add(delay=request.add.delay_seconds, **fields)
            case "fake_device":
                device = request.fake_device
                given = {field.name: value for field, value in device.ListFields()}
                self.faults.fake_device(device.name, given.get("feature_level"), given.get("memory_bytes"))
            case "fake_protocol_version":
                self.protocol_version = request.fake_protocol_version
            case "reset":
                self.faults.reset()
                self.protocol_version = PROTOCOL_VERSION
            case None:
                return pb.FaultsReply(
                    calls=[pb.FaultsReply.Call(stage=s, subject=w) for s, w in self.faults.calls]
                )
        return pb.FaultsReply()
