"""A matrix in any format, in memory and in files."""
