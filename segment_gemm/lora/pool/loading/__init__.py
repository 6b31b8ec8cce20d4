"""Turns an adapter's files into the contents of a slot."""
