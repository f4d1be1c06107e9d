"""Closed-form refitting and distillation of a cut model."""
