"""IVF with PCA, 8-bit scalar quantisation and bound pruning: the `scan` index under L2.

In FAISS's terms it is near `PCAR,IVF,SQ8`. But it keeps what each step loses, so that it has a
lower bound on every distance and can be exact. docs/exactness.md derives the bound.

`build` trains `pca` and `kmeans`, and stores the residuals' codes as `kernels.tiles`. A search
starts at `kernels.scan`: `queries` quantises a batch, and `prune` takes it through each tile.
"""
