"""The errors that a user can mend."""


class DemurError(Exception):
    """Bad input or a bad setting. The message names the file, the cause and the way out."""


def explain(error: BaseException) -> str | None:
    """The message for a user behind `error`, or None if it is a defect that deserves a traceback.

    MONAI wraps whatever a config's component raises in layers of RuntimeError, so the whole chain is searched.
    """
    wrapper = ""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, DemurError):
            return str(link)
        if isinstance(link, OSError) and link.strerror:
            return f"{link.filename or 'input or output'}: {link.strerror}"
        if wrapper.startswith("Failed to instantiate component") and isinstance(link, TypeError | ValueError):
            return f"the config's {wrapper.split()[4]} does not take its settings: {link}"
        if isinstance(link, ModuleNotFoundError) and "Cannot locate class" in str(link):
            return f"a _target_ in the config is misspelt or not installed: {link}"
        wrapper, link = str(link), link.__cause__
    return None
