"""A drop-in for torch's ``DataLoader``.

``dataloader``  the class, and ``install``
``iterators``   iteration in this process; ``parallel`` and ``job`` are the two sides of workers
``sampling``    the keys of each batch; ``fetch`` reads them, ``gather`` all at once
``collate``     default collation into slots; ``placing`` copies large samples there early
``tensors``     how tensors cross between processes
``pipelines``   a pipeline as the dataset
``resume``      states; ``resume_ledger`` counts batches, ``resume_marks`` reads generators
``uploading``   batches on a device
``fuse``        torchvision's datasets and transforms on our kernels
``mistakes``    warnings about what torch lets pass
``private``     every use of torch's private names
"""

from mploader.loader.dataloader import DataLoader, install, uninstall

__all__ = ["DataLoader", "install", "uninstall"]
