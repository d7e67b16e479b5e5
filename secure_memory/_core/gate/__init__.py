"""The one gate that every read and write of a person's data passes."""
