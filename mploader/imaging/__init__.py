"""Image files and their decoders, and columns of images whose pixels are computed on demand."""
