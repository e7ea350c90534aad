"""The one exception that users see."""


class Error(Exception):
    """Something is wrong with the user's model, data or arguments.

    The message is short, and names the file, the place or node, and the cause.
    """
