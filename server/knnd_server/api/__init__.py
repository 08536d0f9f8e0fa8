"""The gRPC face of the service: routing, authentication, admission and metrics."""
