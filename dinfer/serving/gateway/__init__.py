"""The front that clients talk to: the Open Inference Protocol over gRPC and REST."""
