"""Importing this imports every built-in source and transform."""

from mploader.declared import import_builtins

import_builtins()
