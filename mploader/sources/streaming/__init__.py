"""Reads files a block at a time, so that they need not fit on the disk."""
