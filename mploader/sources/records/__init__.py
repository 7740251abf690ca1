"""TFRecord, MindRecord and HDF5."""
