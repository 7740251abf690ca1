"""Transforms for any kind of column. Give them to ``map``, or call one on a single array."""

# Written by scripts/stubs.py.
from mploader.transforms.arrays import Concatenate as Concatenate
from mploader.transforms.arrays import Duplicate as Duplicate
from mploader.transforms.arrays import Fill as Fill
from mploader.transforms.arrays import Mask as Mask
from mploader.transforms.arrays import OneHot as OneHot
from mploader.transforms.arrays import PadEnd as PadEnd
from mploader.transforms.arrays import Relational as Relational
from mploader.transforms.arrays import Slice as Slice
from mploader.transforms.arrays import TypeCast as TypeCast
from mploader.transforms.arrays import Unique as Unique
from mploader.transforms.combinators import Compose as Compose
from mploader.transforms.combinators import RandomApply as RandomApply
from mploader.transforms.combinators import RandomChoice as RandomChoice
from mploader.transforms.combinators import RandomOrder as RandomOrder
