"""Where in a model adapters can go, and how to reach each place."""
