"""Word alignments, and the glossaries and tags that are built on them."""
