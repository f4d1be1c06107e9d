"""Settings that an artifact stores in the oldest format that can hold them."""

from typing import Any, ClassVar

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class BackwardCompatible(BaseModel, frozen=True, extra="forbid"):
    """Frozen settings that omit their `newer_fields` at the default, since an older release refuses unknown keys."""

    newer_fields: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _in_the_oldest_format(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        content: dict[str, Any] = handler(self)
        for name in self.newer_fields:
            if getattr(self, name) == type(self).model_fields[name].default:
                content.pop(name, None)
        return content
