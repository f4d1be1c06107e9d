"""Filling in a package's templates of C."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from prunelab.targets.c import literals


def rendered(package: str, template: str, values: Mapping[str, Any]) -> str:
    """Fill in one of a package's templates. `values` has the `name` that the C's symbols start with."""
    return _environment(package).get_template(template).render(values, NAME=values["name"].upper())


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": literals.text, "number": literals.number}
    return environment
