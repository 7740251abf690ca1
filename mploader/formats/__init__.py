"""File formats, read and written without any knowledge of pipelines."""
