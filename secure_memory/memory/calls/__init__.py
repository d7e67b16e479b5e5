"""The methods of Memory, by subject. Each checks its arguments and passes the gate."""
