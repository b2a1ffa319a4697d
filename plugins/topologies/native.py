from .auto import Auto


class Native(Auto):
    """Hands sums and means of floating-point arrays to MPI's own all-reduce.

    The rest goes as in auto, and so does everything in a job that does not use MPI.
    """

    native = True
