class UserError(Exception):
    """Something the user can put right. The command prints it as one line, and exits with 1."""
