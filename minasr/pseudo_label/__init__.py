"""`--unlabelled`: learning from a teacher's labels. This calls training, which knows nothing of it."""
