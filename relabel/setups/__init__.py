"""Works out the set-up of a task from its environment or its episodes."""
