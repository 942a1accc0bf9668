"""Optional transforms that make a loaded model faster. The rest of the package works without them."""
