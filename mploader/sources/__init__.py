"""Each kind of data, one module a format: its reader, and the dataset class that users call."""
