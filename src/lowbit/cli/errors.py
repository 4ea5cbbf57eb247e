class UserError(Exception):
    """Something the user can put right. The command prints it as one line, and exits with 1."""


def first_line(error: Exception) -> str:
    """Of another library's error, as the reason in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
