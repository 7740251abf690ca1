"""Reads a user's JSON file, with errors that name it."""

import json
import os
from typing import Any


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:  # bytes, so that a byte-order mark is understood
            return json.load(file)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
