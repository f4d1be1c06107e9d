"""The name of a precision."""

from typing import cast, get_args

from prunelab.artifact.quantization import Precision
from prunelab.support.errors import unknown


def check_precision(name: str) -> Precision:
    if (precision := str(name).strip().lower()) not in get_args(Precision):
        raise unknown("precision", precision, get_args(Precision))
    return cast(Precision, precision)
