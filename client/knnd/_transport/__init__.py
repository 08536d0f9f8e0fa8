"""How calls travel: protobuf conversion, channels, retries and batching. Not for users."""
