"""The backward passes between two steps, which leave the whole batch's gradient in `.grad`."""
