"""What an agent's loop calls, on an embedded or a remote memory."""
