class Refused(Exception):
    """A set-up that cannot be recorded faithfully, or bad input. The message gives the way out."""
