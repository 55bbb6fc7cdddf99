"""The wording of errors."""


class ChangedError(ValueError):
    """The model or the image is no longer the one that was explained."""


def one_line(error: BaseException) -> str:
    """Return an error as one line. Those that do not explain themselves get their type's name."""
    text = " ".join(str(error).split())
    if text and isinstance(error, ValueError | OSError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")
