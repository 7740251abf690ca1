"""A drop-in for torch's ``DataLoader``.

``dataloader``  the class, and ``install``
``iterators``   iteration in this process; ``parallel`` and ``job`` are the two sides of workers
``feed``        torch's schedule of batches and workers, for the engine's scheduler
``sampling``    the keys of each batch; ``fetch`` reads them, ``gather`` all at once
``collate``     default collation into slots; ``placing`` copies large samples there early
``tensors``     how tensors cross between processes
``pipelines``   a pipeline as the dataset
``resume``      states; ``resume_ledger`` counts batches, ``resume_marks`` reads generators
``uploading``   batches on a device
``fuse``        torchvision's datasets and transforms on our kernels
``passes``      counts epochs, and moves a sampler on; ``dataset_epochs`` tells persistent workers
``clones``      reseeds the generators that workers inherit
``repeats``     refuses a stream that every worker reads whole
``parts``       what a dataset or a sampler is built from
``foreign``     workers that are not Python's own processes
``frameworks``  what Lightning and Accelerate do around a loader
``private``     every use of torch's private names
"""

from mploader.loader.dataloader import DataLoader, install, uninstall

__all__ = ["DataLoader", "install", "uninstall"]
