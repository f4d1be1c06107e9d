"""This project's own method: every kind of cut in one currency, and repair in closed form."""
