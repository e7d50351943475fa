"""A model's own prefix, which an input may have already."""


def lacks_prefix(text: str, prefix: str) -> bool:
    """Whether `prefix` has to be added. The space after a closing colon or the like is optional."""
    bare = prefix.rstrip()
    return not text.lstrip().startswith((prefix if bare[-1:].isalnum() else bare).lstrip())
