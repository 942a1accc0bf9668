"""Hugging Face model folders, in and out, and what differs from one `--model` to another."""
