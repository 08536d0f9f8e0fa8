"""Reading and writing users' files.

`sources` opens one, and `cells` turns its cells into values.
"""
