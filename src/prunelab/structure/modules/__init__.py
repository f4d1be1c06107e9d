"""Calling, copying and reading any `nn.Module`, without its graph."""
