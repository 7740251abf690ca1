"""A drop-in for torch's ``DataLoader``.

``dataloader``         the class, and ``install``
``iterators``          iteration in this process; ``parallel`` and ``worker`` do it with workers
``feed``               torch's schedule of batches and workers, for the engine's scheduler
``sampling``           the keys of each batch; ``fetch`` reads them, ``gather`` all at once
``collate``            default collation into slots; ``early_collate`` copies large samples early
``tensors``            how tensors cross between processes
``pipelines``          a pipeline as the dataset
``saving``             states: ``resume`` has their contents, and ``state_text`` their form
``uploading``          batches on a device
``fuse``               a dataset's Pillow and torchvision calls on our kernels
``passes``             counts epochs, and moves a sampler on
``dataset_epochs``     tells persistent workers the dataset's epoch
``cloned_generators``  reseeds the generators that workers inherit
``repeated_streams``   refuses a stream that every worker reads whole
``components``         what a dataset or a sampler is built from
``foreign_workers``    workers that are not Python's own processes
``frameworks``         what Lightning, Accelerate, ``Trainer`` and the user's code do
``torch_private``      every use of torch's private names
"""

from mploader import extras

extras.require("torch", "torch")  # which checks its version before any private name is needed

from mploader.loader.dataloader import DataLoader, install, uninstall  # noqa: E402

__all__ = ["DataLoader", "install", "uninstall"]
