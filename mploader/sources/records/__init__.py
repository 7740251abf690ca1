"""TFRecord, MindRecord and HDF5."""

__all__: list[str] = []
