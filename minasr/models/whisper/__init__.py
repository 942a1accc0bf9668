"""`--model whisper`."""
