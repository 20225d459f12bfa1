"""Files of episodes and of goals: a folder for each family of formats."""
