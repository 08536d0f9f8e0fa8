"""A 16-way tree of bounding boxes, like an R-tree: the `scan` index in few dimensions."""
