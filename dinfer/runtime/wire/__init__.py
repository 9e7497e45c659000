"""Protobuf messages, their conversions, and gRPC plumbing."""
