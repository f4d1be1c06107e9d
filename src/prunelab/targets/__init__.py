"""The runtimes that a model ships to: export, check, run, time and size."""
