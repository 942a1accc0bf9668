"""A reader for each format that corpora come in. Each gives clips; sources.py has the table that picks one."""
