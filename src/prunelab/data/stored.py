"""Settings that are stored, and whose text must stay the same as fields are added."""

from typing import Any, ClassVar

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class StoredSettings(BaseModel, frozen=True, extra="forbid"):
    """Frozen settings that omit their `newer_fields` at the default, so that stored studies' keys stay the same."""

    newer_fields: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_newer_defaults(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        content: dict[str, Any] = handler(self)
        for name in self.newer_fields:
            if getattr(self, name) == type(self).model_fields[name].default:
                content.pop(name, None)
        return content
