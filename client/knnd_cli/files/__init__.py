"""Reading and writing users' files.

`sources` opens one, and `fields` turns its cells into values.
"""
