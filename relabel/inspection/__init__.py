"""Looks at episodes, and says what they hold and what is wrong with them."""
