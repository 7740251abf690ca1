"""Local and remote files, read by ranges or mapped, and the cache on the local disk."""
