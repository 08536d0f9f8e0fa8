"""The `torch` index: exact brute force on GPUs.

`index` spreads the points over the `devices`. On each `card`, `residency` keeps them in `chunks`.
`fused` searches a chunk with the Triton kernels of `kernel`, on the float16 `codes` of its points,
at the quickest of the `launches` that passes the `self_check`. Otherwise `brute_force` does, in
plain PyTorch. Neither waits for the device: each queues work, and returns what reads its result.
"""
