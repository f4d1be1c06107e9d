"""Timing on another machine: the kit that goes there, and the target that its timings make."""
