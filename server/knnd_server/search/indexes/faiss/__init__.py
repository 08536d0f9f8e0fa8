"""FAISS's indexes. They only propose rows, so their own distances are never returned."""
