"""Translates files: gettext catalogues, HTML, subtitles and plain text.

Each format is a function from a file's text to the edits that translate it, so all else in the file
stays as it is. `formats.py` runs one twice: first to collect the passages, then with their
translations.
"""
