"""What `dlm bench` measures: this project's own tables, and the outside peers. Each part returns plain JSON."""
