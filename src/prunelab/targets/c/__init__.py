"""C99 with no heap and no dependency."""
