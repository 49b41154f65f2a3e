"""A mark for numbers that must survive being stored."""


class Exact(float):
    """A setting, such as a learning rate. A record keeps all of its digits, where it rounds a measurement."""
