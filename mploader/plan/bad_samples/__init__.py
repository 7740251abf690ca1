"""Replacing or skipping the samples that cannot be read, decoded or transformed."""
