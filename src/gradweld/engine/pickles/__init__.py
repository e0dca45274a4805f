"""A whole optimizer as a pickle, today's and those of earlier releases."""
