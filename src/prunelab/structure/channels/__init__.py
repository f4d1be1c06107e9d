"""Which channels of a model are tied together, what they cost, and cutting them with proof."""
