"""Readers for the formats that corpora come in. Each gives clips; sources.py picks the reader."""
