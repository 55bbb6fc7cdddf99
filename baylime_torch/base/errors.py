"""The wording of errors."""


def one_line(error: BaseException) -> str:
    """Return an error as one line. Those that do not explain themselves get their type's name."""
    text = " ".join(str(error).split())
    if text and isinstance(error, ValueError | OSError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")
