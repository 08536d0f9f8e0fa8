"""The `torch` index: exact brute force on GPUs.

`index` spreads the points over `devices`, in `chunks`. `fused` searches a chunk with the Triton
`kernel`, if that passes its `self_check`. Otherwise `brute_force` does, in plain PyTorch.
"""
