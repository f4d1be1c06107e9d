"""Gives the API reference the keywords that `@takes` adds to a function, which its source does not show."""

import inspect

import griffe

from prunelab.api import keywords


class Keywords(griffe.Extension):
    def on_function_instance(self, *, func, **_):
        for decorator in func.decorators:
            if decorator.callable_path.endswith(".takes"):
                declared = getattr(keywords, str(decorator.value.arguments[0]))
                first, second, _ = func.parameters
                func.parameters = griffe.Parameters(first, second, *map(shown, keywords.parameters(declared)))
                func.docstring.value = keywords.documented(func.docstring.value, declared)


def shown(parameter: inspect.Parameter) -> griffe.Parameter:
    kind = griffe.ParameterKind.keyword_only
    return griffe.Parameter(parameter.name, annotation=parameter.annotation, kind=kind, default=repr(parameter.default))
