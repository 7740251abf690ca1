"""How a loader replaces or skips bad samples, under the pipeline's policy."""
