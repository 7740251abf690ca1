"""Transforms for any kind of column. Give them to ``map``, or call one on a single array."""

# The public names. Type checkers read this list, and so does lazy_loader in __init__.py.
from .arrays import Concatenate as Concatenate
from .arrays import Duplicate as Duplicate
from .arrays import Fill as Fill
from .arrays import Mask as Mask
from .arrays import OneHot as OneHot
from .arrays import PadEnd as PadEnd
from .arrays import Relational as Relational
from .arrays import Slice as Slice
from .arrays import TypeCast as TypeCast
from .arrays import Unique as Unique
from .combinators import Compose as Compose
from .combinators import RandomApply as RandomApply
from .combinators import RandomChoice as RandomChoice
from .combinators import RandomOrder as RandomOrder
from .features import HashBuckets as HashBuckets
from .features import Log1p as Log1p
from .features import Stack as Stack
from .reading import ReadFile as ReadFile
