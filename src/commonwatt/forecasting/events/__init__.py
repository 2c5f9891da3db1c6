"""Declared events and detected level changes. Both restate the history that the model sees."""
