"""Messages generated from protos/knnd/v1 by `make protos`."""
