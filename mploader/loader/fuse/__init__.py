"""Runs the Pillow and torchvision calls of any dataset on our kernels, while a batch is read.

``status``        what a loader keeps for this, and whether it was on
``reading``       puts the hooks in place around one fetch; ``hooks`` swaps the functions
``session``       what the hooks know of the loader that this thread is reading for
``deferred``      Pillow images whose pixels come when first needed
``pillow_calls``  our versions of Pillow's functions; ``jpeg_headers`` shortens its ``open``
``compose``       our ``Compose``; ``steps`` are its crops, flips and colours; ``to_tensor`` ends it
``known``         which steps those are
``lookup_table``  what each level of an image becomes in the tensor
``pending``       tensors that ``fuse=True`` leaves for collation to compute
``self_check``    compares each of those with the installed library, before it is first used
``compiling``     the process that compiles the kernels on a new machine
"""
