"""Methods that remove channels or units."""
