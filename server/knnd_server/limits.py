"""The stated limits, set above what users really bring. docs/operations.md lists them."""

MAX_DIMENSIONS = 65_536
MAX_OUTPUTS = 65_536
MAX_POINTS = 2**31 - 2**20  # rows are numbered in 32 bits, with room for padding
MAX_MAGNITUDE = 1e300  # so that no sum of differences overflows
MAX_WEIGHT = 1e100
MAX_LABELS = 1000  # for one row
MAX_HELD_OUT = 1_000_000
MAX_TAGS = 256
MAX_CONDITIONS = 256
MAX_REPLY_BYTES = 256 << 20
MAX_REQUEST_ID = 128
