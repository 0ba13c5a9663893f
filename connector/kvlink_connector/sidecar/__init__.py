"""The gRPC client for the local sidecar."""
