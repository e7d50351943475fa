"""Turns recordings into Whisper's requests, and their outputs into transcripts."""
