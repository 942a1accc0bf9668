"""All that differs from one kind of model to another. family.py says what that is, and registry.py lists the kinds."""
