"""Files of episodes and of goals: one module for each format."""
