"""What every CTC model shares."""
