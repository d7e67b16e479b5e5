"""What the server and the clients must agree on: the calls, their JSON, and the form of a failure."""
