"""Plain reference loops and data that the tests share."""
