"""The parts of `dlm bench`. Each has a function that measures and returns plain JSON, and one that describes it."""
