import shoal


class Fixed(shoal.Policy):
    """Changes nothing."""
