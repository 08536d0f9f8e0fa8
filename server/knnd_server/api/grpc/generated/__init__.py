"""Messages generated from protos/inference by `make protos`. They clash with tritonclient's in one process."""
