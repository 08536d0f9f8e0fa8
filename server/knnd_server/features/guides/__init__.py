"""Guides: quick models whose scores become extra coordinates, so that neighbours are rows that
look alike and that the guide judges alike.

`encoding` adds a `guide`'s scores to a plain encoding's points. A guide is `trees`, a `linear`
model or both, on the same `inputs`, once for each of its `folds`. All of it is plain data, in
`records`. `insight/guides` fits them.
"""
