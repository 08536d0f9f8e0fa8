"""The `torch` index. `index` spreads the points over devices in `slabs`; each slab is searched by
`fused`, around the Triton `kernel`, or else by `plain` PyTorch. `trust` decides between them.
"""
