"""The service: what each call of the API does, whether it came over gRPC or from this process."""
