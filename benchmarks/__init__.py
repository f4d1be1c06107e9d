# Before timm or ONNX Runtime, so that the latter's telemetry is off.
import prunelab  # noqa: F401
