"""Reads recordings, and turns Whisper's tokens into timed text. Nothing here uses the engine."""
