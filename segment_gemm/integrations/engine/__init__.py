"""What a plug-in needs for any serving engine. Nothing here imports an engine."""
