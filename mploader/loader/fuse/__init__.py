"""``fuse=True``: torchvision's datasets and transforms, run on our kernels."""
