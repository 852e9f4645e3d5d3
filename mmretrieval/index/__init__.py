"""The store, FAISS, and keeping in step with the sources."""
