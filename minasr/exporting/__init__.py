"""`minasr export`: write a model for another runtime, and test it there."""
