"""The release. Checkpoints and artifacts read it here, since an editable install's metadata goes stale."""

__version__ = "0.2.0"
