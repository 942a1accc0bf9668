"""Find the wrong labels of a corpus, by comparing them with a strong model's transcripts."""
